// How deformable convolution divides its work.
//
// The column matrix of im2col is never built whole. It is made for one tile of output pixels and
// one block of input channels at a time, and multiplied while it is still in the cache. A row
// holds one pixel's samples, with channels innermost so that sampling is vectorised.
#pragma once

#include <algorithm>
#include <vector>

#include "ampmigrate.h"
#include "matrices.h"
#include "memory.h"

constexpr int64_t kTilePixels = 96, kBlockChannels = 64;

struct Deform : ampmigrate_deform {
  explicit Deform(const ampmigrate_deform& task) : ampmigrate_deform(task) {}
  const int64_t taps = kernel_h * kernel_w;
  const int64_t pixels = out_h * out_w;
  const int64_t group_outputs = outputs / (channels / group_channels);
  const int64_t deformable_groups = offset_channels / (2 * taps);
  const int64_t deformable_channels = channels / deformable_groups;
  // Images are copied into a frame of zeros, which stands for the corners outside. Samples that
  // are outside altogether read its two bottom rows.
  const int64_t frame_row = width + 2;
  const int64_t frame_cells = (height + 3) * frame_row;
};

// A range of input channels.
struct Channels {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
  // The part from `channel` on that lies in one group of `group_size` channels.
  Channels part(int64_t channel, int64_t group_size) const {
    return {channel, std::min(end, (channel / group_size + 1) * group_size)};
  }
};

// The part of a block in one weight group. Its columns are [tap][channel], padded to whole vectors.
struct Piece : Channels {
  int64_t group, first_column, columns;
};

struct Block : Channels {
  std::vector<Piece> pieces;
  int64_t row;  // the stride of its column matrix
};

inline std::vector<Block> blocks_of(const Deform& d, int64_t block_channels) {
  std::vector<Block> blocks;
  for (int64_t begin = 0; begin < d.channels; begin += block_channels) {
    Block block{{begin, std::min(d.channels, begin + block_channels)}, {}, 0};
    int64_t column = 0;
    for (int64_t channel = begin; channel < block.end; channel = block.pieces.back().end) {
      Channels part = block.part(channel, d.group_channels);
      block.pieces.push_back({part, channel / d.group_channels, column, d.taps * part.size()});
      column += round_up(d.taps * part.size(), kLanes);
    }
    block.row = row_stride(column);
    blocks.push_back(std::move(block));
  }
  return blocks;
}

inline int64_t longest_row(const std::vector<Block>& blocks) {
  int64_t longest = 0;
  for (const Block& block : blocks) longest = std::max(longest, block.row);
  return longest;
}

// Where a piece's weights for one of its group's outputs start, as [channel][tap].
inline int64_t filter_index(const Deform& d, const Piece& piece, int64_t output) {
  int64_t filter = piece.group * d.group_outputs + output;
  return (filter * d.group_channels + piece.begin % d.group_channels) * d.taps;
}

// Copies a block of one image into its frame, as [cell][channel].
inline void frame_image(const Deform& d, int64_t image, const Block& block, float* frame) {
  int64_t size = block.size();
  const float* source = d.input + image * d.image_stride + block.begin * d.channel_stride;
  clear(frame, (d.frame_row + 1) * size);
  for (int64_t y = 0; y < d.height; ++y) {
    const float* from = source + y * d.width * d.pixel_stride;
    float* to = frame + ((y + 1) * d.frame_row + 1) * size;
    if (d.channel_stride == 1) {
      for (int64_t x = 0; x < d.width; ++x)
        std::copy_n(from + x * d.pixel_stride, size, to + x * size);
    } else {
      transpose({from, d.channel_stride}, {to, size}, size, d.width);
    }
    clear(to + d.width * size, 2 * size);
  }
  clear(frame + (d.height + 1) * d.frame_row * size, 2 * d.frame_row * size);
}
