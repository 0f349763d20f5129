// y = activation(weight * (x - mean) / sqrt(variance + eps) + bias + residual), in four passes over
// memory: `moments` and `normalize` forward, `gradient_sums` and `input_gradient` backward. Each
// backward pass recomputes the activation's input. cpu/ and cuda/ each define them.
//
// Views are as in params.h. Statistics are float64, so that a large mean loses nothing.
#pragma once

#include <gradops/core/activation.h>

#include <cmath>

#include "params.h"

namespace gradops::nhwc_conv {

// What shares a mean and a variance: a group of adjacent channels, over a set of consecutive
// pixels. A batch norm has one set, and a group for each channel. A group norm has a set for each
// sample.
struct Grouping {
  int64_t sets, pixels;      // Their number, and the pixels in each.
  int64_t groups, channels;  // Their number, and the channels in each.

  GRADOPS_INLINE int64_t width() const { return groups * channels; }
};

struct MomentsParams {
  Grouping grouping;
  View<4> x;
  double *mean, *variance;  // (sets, groups). The variance is the biased one.
  Workspace workspace;
};

void moments(const MomentsParams& p, Stream stream);

// What a set's elements of one channel need. With d = x - centre, the activation's input is
// scale * d + shift + residual. With dz its gradient, that of x is scale * dz + slope * d + offset.
template <class Acc>
struct Coefficients {
  Acc centre, scale, shift, slope, offset;
};

struct GroupStatistics {
  double mean = 0, inverse_deviation = 1;
  // The group's averages of weight * dz, and of that times the normalised x.
  double mean_gradient = 0, mean_product = 0;
};

struct Norm {
  Grouping grouping;
  View<4> x, residual;
  const double *mean, *variance;  // (sets, groups). If they are null, x is not normalised.
  double eps;
  View<1> weight, bias;
  Activation activation;
  double negative_slope;

  // `sums` are those of `gradient_sums`, or null if the statistics do not depend on x.
  template <class Acc>
  GRADOPS_INLINE GroupStatistics statistics(int64_t set, int64_t group, const double* sums) const {
    if (!mean) return {};
    const int64_t index = set * grouping.groups + group;
    GroupStatistics result{mean[index], 1 / sqrt(variance[index] + eps)};
    if (!sums) return result;
    const double* const of_gradient = sums + set * grouping.width();
    const double* const of_product = of_gradient + grouping.sets * grouping.width();
    const double share = 1 / (double(grouping.pixels) * grouping.channels);
    for (int64_t k = group * grouping.channels; k < (group + 1) * grouping.channels; ++k) {
      const double factor = weight.data ? share * *weight.at<Acc>(k) : share;
      result.mean_gradient += factor * of_gradient[k];
      result.mean_product += factor * of_product[k];
    }
    return result;
  }

  // The centre is the mean as far as Acc can hold it. The rest of the mean goes into the constants.
  template <class Acc>
  GRADOPS_INLINE Coefficients<Acc> coefficients(const GroupStatistics& group,
                                                int64_t channel) const {
    const Acc centre = group.mean;
    const double rest = group.mean - centre, inverse = group.inverse_deviation;
    const double scale = weight.data ? inverse * *weight.at<Acc>(channel) : inverse;
    const double shift = (bias.data ? *bias.at<Acc>(channel) : 0) - scale * rest;
    const double slope = -inverse * (inverse * group.mean_product);
    const double offset = -inverse * group.mean_gradient - slope * rest;
    return {centre, Acc(scale), Acc(shift), Acc(slope), Acc(offset)};
  }
};

// Turns the sums of dz and of dz * (x - centre) into that of dz times the normalised x.
template <class Acc>
GRADOPS_INLINE double normalised_product(const GroupStatistics& group, double of_gradient,
                                         double of_product) {
  return (of_product - (group.mean - Acc(group.mean)) * of_gradient) * group.inverse_deviation;
}

struct NormalizeParams {
  Norm norm;
  View<4> y;
  Workspace workspace;
};

void normalize(const NormalizeParams& p, Stream stream);

struct GradientSumsParams {
  Norm norm;
  View<4> grad_output;
  // (2, sets, C): the sums over each set's pixels of dz, and of dz times the normalised x. Over the
  // sets, they add up to the gradients of the bias and of the weight.
  double* sums;
  View<4> grad_residual;  // dz itself, if it is wanted.
  Workspace workspace;
};

void gradient_sums(const GradientSumsParams& p, Stream stream);

struct InputGradientParams {
  Norm norm;
  View<4> grad_output;
  const double* sums;  // Null if the statistics do not depend on x.
  View<4> grad_x;
  Workspace workspace;
};

void input_gradient(const InputGradientParams& p, Stream stream);

}  // namespace gradops::nhwc_conv
