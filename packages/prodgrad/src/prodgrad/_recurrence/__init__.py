"""The linear recurrence behind `linear_scan` and `segment_linear_scan`."""
