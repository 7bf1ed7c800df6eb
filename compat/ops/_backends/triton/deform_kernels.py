"""The sampling kernels of deformable convolution.

A program takes one kernel tap, one deformable group and BLOCK_S output positions ("samples"). It
works out their coordinates once, then walks over the group's channels, BLOCK_C at a time.

`images` is channels-last where memory allows. The reads and atomic additions at one corner are
then contiguous however wild the offsets are. `columns` is [channel, tap, sample], the order of
the weight, and Triton transposes each tile on its way there.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl

# Triton would compile a variant for each of these that is 1 or a multiple of 16.
_SIZES = [
    "samples",
    "first_image",
    "first_row",
    "rows",
    "height",
    "width",
    "out_height",
    "out_width",
    "kernel_h",
    "kernel_w",
    "stride_h",
    "stride_w",
    "pad_h",
    "pad_w",
    "dilation_h",
    "dilation_w",
]


@triton.jit
def _axis(base: tl.tensor, shift: tl.tensor, size: tl.tensor) -> tuple[tl.tensor, ...]:
    """The pixel before a coordinate, the way from it to the next, and whether it is in range."""
    coordinate = base.to(tl.float32) + shift
    inside = (coordinate > -1.0) & (coordinate < size.to(tl.float32))
    # NaN, infinite and huge coordinates stop here, before anything becomes an index.
    safe = tl.where(inside, coordinate, 0.0)
    floor = tl.floor(safe)
    return floor.to(tl.int32), safe - floor, inside


@triton.jit(do_not_specialize=_SIZES)
def sample(
    columns: tl.tensor,
    images: tl.tensor,
    offset: tl.tensor,
    mask: tl.tensor,
    d_images: tl.tensor,
    d_offset: tl.tensor,
    d_mask: tl.tensor,
    pitch: tl.tensor,
    samples: tl.tensor,
    first_image: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    kernel_h: tl.tensor,
    kernel_w: tl.tensor,
    stride_h: tl.tensor,
    stride_w: tl.tensor,
    pad_h: tl.tensor,
    pad_w: tl.tensor,
    dilation_h: tl.tensor,
    dilation_w: tl.tensor,
    GROUPS: tl.constexpr,
    GROUP_CHANNELS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    WRITE_COLUMNS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_S: tl.constexpr,
) -> None:
    """Both directions; whatever is passed as None is compiled out.

    With any of d_images, d_offset and d_mask, `columns` comes in holding its own gradient. With
    WRITE_COLUMNS it leaves holding the sampled values, so one pass serves all four gradients.
    `columns`, `images` and `d_images` hold one chunk, and the other tensors the whole batch.
    """
    # Taps vary fastest, so programs that read the same pixels run together.
    taps = kernel_h * kernel_w
    tap = tl.program_id(0) % taps
    group = tl.program_id(0) // taps % GROUPS
    s = tl.program_id(0) // taps // GROUPS * BLOCK_S + tl.arange(0, BLOCK_S)[None, :]
    present = s < samples
    image = (s // out_width // rows).to(tl.int64)
    row = first_row + s // out_width % rows
    column = s % out_width

    out_area = out_height.to(tl.int64) * out_width
    plane = (((first_image + image) * GROUPS + group) * taps + tap) * out_area
    at_mask = plane + row.to(tl.int64) * out_width + column
    at_offset = at_mask + plane
    shift_y = tl.load(offset + at_offset, mask=present, other=0.0)
    shift_x = tl.load(offset + at_offset + out_area, mask=present, other=0.0)
    scale = tl.full((1, BLOCK_S), 1.0, tl.float32)
    if mask is not None:
        scale = tl.load(mask + at_mask, mask=present, other=0.0)

    y, down, inside_y = _axis(
        row * stride_h - pad_h + tap // kernel_w * dilation_h, shift_y, height
    )
    x, right, inside_x = _axis(
        column * stride_w - pad_w + tap % kernel_w * dilation_w, shift_x, width
    )
    up = 1.0 - down
    left = 1.0 - right
    inside = present & inside_y & inside_x
    # What a sample that is not read comes to: 0, or NaN for a NaN offset.
    unread_y = tl.where(shift_y != shift_y, shift_y, 0.0)
    unread_x = tl.where(shift_x != shift_x, shift_x, 0.0)
    unread = unread_y + unread_x
    has_00 = inside & (y >= 0) & (x >= 0)
    has_01 = inside & (y >= 0) & (x + 1 < width)
    has_10 = inside & (y + 1 < height) & (x >= 0)
    has_11 = inside & (y + 1 < height) & (x + 1 < width)

    area = height.to(tl.int64) * width
    pixel = y.to(tl.int64) * width + x
    if CHANNELS_LAST:
        step_c = 1
        step_x = GROUPS * GROUP_CHANNELS
        corner = (image * area + pixel) * step_x
    else:
        step_c = area
        step_x = 1
        corner = image * area * (GROUPS * GROUP_CHANNELS) + pixel
    step_y = width.to(tl.int64) * step_x

    sum_y = tl.zeros((BLOCK_C, BLOCK_S), tl.float32)
    sum_x = tl.zeros((BLOCK_C, BLOCK_S), tl.float32)
    sum_mask = tl.zeros((BLOCK_C, BLOCK_S), tl.float32)
    for first in range(0, GROUP_CHANNELS, BLOCK_C):
        c = first + tl.arange(0, BLOCK_C)[:, None]
        live = c < GROUP_CHANNELS
        channel = (group * GROUP_CHANNELS + c).to(tl.int64)
        at = corner + channel * step_c
        # Masking by the padded length rather than by `present` keeps these accesses vectorised.
        tile = columns + (channel * taps + tap) * pitch + s
        in_tile = live & (s < pitch)

        # The compiler drops whichever of these five loads nothing below uses.
        grad = tl.load(tile, mask=in_tile, other=0.0)
        v00 = tl.load(images + at, mask=live & has_00, other=0.0)
        v01 = tl.load(images + at + step_x, mask=live & has_01, other=0.0)
        v10 = tl.load(images + at + step_y, mask=live & has_10, other=0.0)
        v11 = tl.load(images + at + step_y + step_x, mask=live & has_11, other=0.0)
        top = left * v00 + right * v01
        bottom = left * v10 + right * v11
        value = up * top + down * bottom

        if d_offset is not None:
            sum_y += grad * (bottom - top)
            sum_x += grad * (up * (v01 - v00) + down * (v11 - v10))
        if d_mask is not None:
            sum_mask += grad * value
        if d_images is not None:
            into = d_images + at
            _spread(into, grad * scale, up * left, live & has_00)
            _spread(into + step_x, grad * scale, up * right, live & has_01)
            _spread(into + step_y, grad * scale, down * left, live & has_10)
            _spread(into + step_y + step_x, grad * scale, down * right, live & has_11)
        if WRITE_COLUMNS:
            if (d_images is not None or d_offset is not None) or d_mask is not None:
                # Every thread must have read the tile's gradient before any overwrites it.
                tl.debug_barrier()
            tl.store(tile, (value + unread) * scale, mask=in_tile)

    if d_offset is not None:
        # The slope along one axis is interpolated along the other.
        d_y = tl.where(inside, tl.sum(sum_y, 0)[None, :] * scale, unread_x)
        d_x = tl.where(inside, tl.sum(sum_x, 0)[None, :] * scale, unread_y)
        tl.store(d_offset + at_offset, d_y, mask=present)
        tl.store(d_offset + at_offset + out_area, d_x, mask=present)
    if d_mask is not None:
        d_scale = tl.where(inside, tl.sum(sum_mask, 0)[None, :], unread)
        tl.store(d_mask + at_mask, d_scale, mask=present)


@triton.jit
def _spread(into: tl.tensor, grad: tl.tensor, share: tl.tensor, valid: tl.tensor) -> None:
    # Whole offsets, such as a new layer's zeros, need one atomic addition instead of four.
    tl.atomic_add(into, grad * share, mask=valid & (share != 0.0), sem="relaxed")
