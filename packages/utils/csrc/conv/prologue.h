#pragma once

#include <gradops/conv/fusion.h>
#include <gradops/cpu/tile.h>

namespace gradops::conv {

// Copies a part of the prologue's input, and applies the prologue on the way.
void copy_through(const Prologue& prologue, const View<3>& from, cpu::Tile<float> to);

}  // namespace gradops::conv
