// Bilinear sampling of a tile's pixels from a framed image, and its gradients.
#pragma once

#include <limits>

#include "deform_layout.h"

// A run of one image's output pixels, with the places where one tap samples for them.
struct Tile {
  Tile(const Deform& d, int64_t image, int64_t first, int64_t longest)
      : image(image), first(first), count(std::min(longest, d.pixels - first)) {
    int64_t y = first / d.out_w, x = first % d.out_w;
    for (int64_t p = 0; p < count; ++p) {
      origin_y[p] = y * d.stride_h - d.pad_h;
      origin_x[p] = x * d.stride_w - d.pad_w;
      if (++x == d.out_w) x = 0, ++y;
    }
  }

  // Counts the planes of the mask, and the pairs of planes of the offset.
  int64_t plane(const Deform& d, int64_t deformable_group, int64_t tap) const {
    return (image * d.deformable_groups + deformable_group) * d.taps + tap;
  }

  void locate(const Deform& d, int64_t deformable_group, int64_t tap) {
    int64_t index = plane(d, deformable_group, tap);
    const float* __restrict dy = d.offset + 2 * index * d.pixels + first;
    const float* __restrict dx = dy + d.pixels;
    const float tap_y = tap / d.kernel_w * d.dilation_h, tap_x = tap % d.kernel_w * d.dilation_w;
    const float height = d.height, width = d.width;
    const int32_t frame_row = d.frame_row;
    for (int64_t p = 0, end = count; p < end; ++p) {
      float y = origin_y[p] + tap_y + dy[p], x = origin_x[p] + tap_x + dx[p];
      bool is_nan = (y != y) | (x != x);
      // NaN fails every comparison, so only a coordinate inside the frame becomes an index.
      bool inside = (y > -1) & (y < height) & (x > -1) & (x < width);
      y = inside ? y : height;
      x = inside ? x : 0;
      int32_t top = int32_t(y) - (y < 0), left = int32_t(x) - (x < 0);
      cell[p] = (top + 1) * frame_row + left + 1;
      down[p] = is_nan ? std::numeric_limits<float>::quiet_NaN() : y - top;
      right[p] = x - left;
    }
    if (d.mask)
      std::copy_n(d.mask + index * d.pixels + first, count, mask);
    else
      std::fill_n(mask, count, 1.f);
  }

  const int64_t image, first, count;
  float origin_y[kTilePixels], origin_x[kTilePixels];
  int32_t cell[kTilePixels];  // of the top left corner
  float down[kTilePixels], right[kTilePixels], mask[kTilePixels];
};

// Channels that share a weight group and a deformable group, at one tap.
struct Run {
  Channels channels;
  int64_t deformable_group, tap;
  int64_t in_cell, column;    // where they start in a cell of the frame and a row of columns
  int64_t to_right, to_down;  // steps in the frame
};

// Visits each run of a piece, with the tile located for it.
template <class Visit>
INLINE void for_each_run(const Deform& d, const Block& block, const Piece& piece, Tile& tile,
                         Visit visit) {
  for (int64_t channel = piece.begin; channel < piece.end;) {
    Channels part = piece.part(channel, d.deformable_channels);
    int64_t group = channel / d.deformable_channels;
    for (int64_t tap = 0; tap < d.taps; ++tap) {
      tile.locate(d, group, tap);
      int64_t column = piece.first_column + tap * piece.size() + channel - piece.begin;
      visit(Run{part, group, tap, channel - block.begin, column, block.size(),
                block.size() * d.frame_row});
    }
    channel = part.end;
  }
}

// Covers `count` channels with the widest vectors that fit: visit(vector type, begin, end).
template <class Visit>
INLINE void by_vectors(int64_t count, Visit visit) {
  int64_t wide = count / kLanes * kLanes, narrow = count / 4 * 4;
  if (wide) visit(Floats{}, 0, wide);
  if (wide < narrow) visit(Floats4{}, wide, narrow);
  if (narrow < count) visit(0.f, narrow, count);
}

// The four corners' shares in a masked sample.
struct Shares {
  INLINE Shares(const Tile& tile, int64_t p) {
    float lower = tile.down[p] * tile.mask[p], upper = (1 - tile.down[p]) * tile.mask[p];
    float right = tile.right[p], left = 1 - right;
    a = upper * left, b = upper * right, c = lower * left, d = lower * right;
  }
  float a, b, c, d;
};

inline void sample_piece(const Deform& d, const Block& block, const Piece& piece, Tile& tile,
                         const float* frame, float* columns) {
  for_each_run(d, block, piece, tile, [&](const Run run) {
    by_vectors(run.channels.size(), [&](auto vector, int64_t begin, int64_t end) {
      using T = decltype(vector);
      for (int64_t p = 0, count = tile.count, row = block.row; p < count; ++p) {
        const Shares share(tile, p);
        const float* upper = frame + tile.cell[p] * run.to_right + run.in_cell;
        const float* lower = upper + run.to_down;
        float* column = columns + p * row + run.column;
        for (int64_t c = begin; c < end; c += lanes_of<T>)
          store(column + c,
                share.a * load<T>(upper + c) + share.b * load<T>(upper + run.to_right + c) +
                    share.c * load<T>(lower + c) + share.d * load<T>(lower + run.to_right + c));
      }
    });
  });
}

// A run's gradients with respect to its coordinates and mask, summed over its channels.
struct RunGradients {
  float y[kTilePixels] = {}, x[kTilePixels] = {}, mask[kTilePixels] = {};
};

// `columns` comes in as the gradient of the samples, and leaves as the samples themselves.
// Adds the image's gradient to `d_frame`, unless that is null.
inline RunGradients backward_of_run(const Run run, const Tile& tile, const float* frame,
                                    float* d_frame, Rows<float> columns) {
  RunGradients result;
  by_vectors(run.channels.size(), [&](auto vector, int64_t begin, int64_t end) {
    using T = decltype(vector);
    for (int64_t p = 0, count = tile.count; p < count; ++p) {
      const Shares share(tile, p);
      const float down = tile.down[p], right = tile.right[p], mask = tile.mask[p];
      const int64_t upper = tile.cell[p] * run.to_right + run.in_cell, lower = upper + run.to_down;
      float* column = columns.data + p * columns.row + run.column;
      T d_y{}, d_x{}, d_mask{};
      for (int64_t c = begin; c < end; c += lanes_of<T>) {
        const T grad = load<T>(column + c);
        const T upper_left = load<T>(frame + upper + c), lower_left = load<T>(frame + lower + c);
        const T upper_rise = load<T>(frame + upper + run.to_right + c) - upper_left;
        const T lower_rise = load<T>(frame + lower + run.to_right + c) - lower_left;
        const T top = upper_left + right * upper_rise;
        const T along_y = lower_left + right * lower_rise - top;
        const T sample = top + down * along_y;
        d_y += grad * along_y;
        d_x += grad * (upper_rise + down * (lower_rise - upper_rise));
        d_mask += grad * sample;
        store(column + c, sample * mask);
        if (!d_frame) continue;
        auto add = [&](int64_t corner, float part) {
          store(d_frame + corner + c, load<T>(d_frame + corner + c) + part * grad);
        };
        add(upper, share.a), add(upper + run.to_right, share.b);
        add(lower, share.c), add(lower + run.to_right, share.d);
      }
      result.y[p] += mask * sum_of(d_y);
      result.x[p] += mask * sum_of(d_x);
      result.mask[p] += sum_of(d_mask);
    }
  });
  return result;
}
