//! Copying between two layouts in host memory, with vector loops for the common cases of images.

use std::{array, ptr};

use crate::base::layout::{Row, offsets};

/// A transpose is copied in squares of this many elements a side, which stay in the cache.
const TILE: usize = 32;

/// Copies the elements, of `item` bytes each, that a walk over `dims` visits.
///
/// # Safety
/// Each is readable from `from` and writable from `to`, and the two are apart.
pub unsafe fn copy_strided(from: *const u8, to: *mut u8, dims: &[Row], item: usize) {
    // SAFETY: the caller's promise is the same, and the processor was asked for its features.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            #[target_feature(enable = "avx2")]
            unsafe fn with_avx2(from: *const u8, to: *mut u8, dims: &[Row], item: usize) {
                // SAFETY: as above.
                unsafe { by_size(from, to, dims, item) }
            }
            return with_avx2(from, to, dims, item);
        }
        by_size(from, to, dims, item);
    }
}

// Everything below is inlined, so that it is compiled once for each set of features. It all has the
// safety rule of `copy_strided`, for the dimensions that it is given.

#[inline(always)]
unsafe fn by_size(from: *const u8, to: *mut u8, dims: &[Row], item: usize) {
    // SAFETY: each type has the size of an element.
    unsafe {
        match item {
            1 => by_shape::<u8>(from, to, dims),
            2 => by_shape::<u16>(from, to, dims),
            4 => by_shape::<u32>(from, to, dims),
            8 => by_shape::<u64>(from, to, dims),
            _ => {
                let bytes = Row { len: item, step: (1, 1) };
                by_shape::<u8>(from, to, &[&[bytes], dims].concat());
            }
        }
    }
}

/// The loop that copies two dimensions at a time.
#[derive(Clone, Copy)]
enum Kernel {
    /// The inner one is adjacent on both sides, as in a crop.
    Runs,
    /// From RGB to BGR.
    ReverseChannels,
    /// From HWC to CHW.
    SplitChannels,
    /// From CHW to HWC.
    MergeChannels,
    Tiles,
}

#[inline(always)]
unsafe fn by_shape<T: Copy>(from: *const u8, to: *mut u8, dims: &[Row]) {
    let item = size_of::<T>() as isize;
    let single = Row { len: 1, step: (item, item) };
    let (&inner, rest) = dims.split_first().unwrap_or((&single, &[]));
    let mut rest = crate::Dims::from_slice(rest);
    // The inner dimension is the target's. Unless it is also the source's, pair it with that.
    let nearest = (0..rest.len()).min_by_key(|&dim| rest[dim].step.0.unsigned_abs());
    let is_source_inner =
        |&dim: &usize| rest[dim].step.0.unsigned_abs() < inner.step.0.unsigned_abs();
    let outer = match nearest.filter(is_source_inner) {
        Some(dim) => rest.remove(dim),
        None if rest.is_empty() => single,
        None => rest.remove(0),
    };
    let pixel =
        |channels: Row| (2..=4).contains(&channels.len).then(|| channels.len as isize * item);
    let (kernel, channels) = match (inner.step, outer.step) {
        (step, _) if step == (item, item) => (Kernel::Runs, 0),
        (step, (read, written))
            if step == (-item, item) && Some(read) == pixel(inner) && read == written =>
        {
            (Kernel::ReverseChannels, inner.len)
        }
        ((read, written), (channel, _))
            if Some(read) == pixel(outer) && (written, channel.abs()) == (item, item) =>
        {
            (Kernel::SplitChannels, outer.len)
        }
        ((_, channel), (read, written))
            if Some(written) == pixel(inner) && (read, channel) == (item, item) =>
        {
            (Kernel::MergeChannels, inner.len)
        }
        _ => (Kernel::Tiles, 0),
    };
    for (read, written) in offsets(&rest) {
        // SAFETY: the walk stays among the elements, and so does each kernel.
        unsafe {
            let (from, to) = (from.offset(read), to.offset(written));
            match channels {
                2 => run::<T, 2>(kernel, from, to, inner, outer),
                3 => run::<T, 3>(kernel, from, to, inner, outer),
                _ => run::<T, 4>(kernel, from, to, inner, outer),
            }
        }
    }
}

/// `C` is the number of channels, for the kernels that have any.
#[inline(always)]
unsafe fn run<T: Copy, const C: usize>(
    kernel: Kernel,
    from: *const u8,
    to: *mut u8,
    inner: Row,
    outer: Row,
) {
    let item = size_of::<T>();
    let source = |i: usize, o: usize| {
        from.wrapping_offset(i as isize * inner.step.0 + o as isize * outer.step.0).cast::<T>()
    };
    let target = |i: usize, o: usize| {
        to.wrapping_offset(i as isize * inner.step.1 + o as isize * outer.step.1).cast::<T>()
    };
    // SAFETY: `by_shape` chose the kernel by the steps that it takes for granted. Elements need not
    // be aligned.
    unsafe {
        match kernel {
            Kernel::Runs => {
                for o in 0..outer.len {
                    ptr::copy_nonoverlapping(
                        source(0, o).cast::<u8>(),
                        target(0, o).cast(),
                        inner.len * item,
                    );
                }
            }
            Kernel::ReverseChannels => {
                let (from, to) = (source(C - 1, 0), target(0, 0));
                for pixel in 0..outer.len {
                    for channel in 0..C {
                        let value = from.add(pixel * C + C - 1 - channel).read_unaligned();
                        to.add(pixel * C + channel).write_unaligned(value);
                    }
                }
            }
            Kernel::SplitChannels => {
                // The channels in the order of their addresses, which may be the reverse.
                let nth = |channel| if outer.step.0 < 0 { C - 1 - channel } else { channel };
                let planes: [_; C] = array::from_fn(|channel| target(0, nth(channel)));
                let from = source(0, nth(0));
                for pixel in 0..inner.len {
                    for (channel, plane) in planes.iter().enumerate() {
                        plane
                            .add(pixel)
                            .write_unaligned(from.add(pixel * C + channel).read_unaligned());
                    }
                }
            }
            Kernel::MergeChannels => {
                let (planes, to): ([_; C], _) =
                    (array::from_fn(|channel| source(channel, 0)), target(0, 0));
                for pixel in 0..outer.len {
                    for (channel, plane) in planes.iter().enumerate() {
                        to.add(pixel * C + channel)
                            .write_unaligned(plane.add(pixel).read_unaligned());
                    }
                }
            }
            Kernel::Tiles => {
                let is_transpose =
                    outer.len > 1 && outer.step.0.unsigned_abs() < inner.step.0.unsigned_abs();
                let width = if is_transpose { TILE } else { inner.len };
                for first_outer in (0..outer.len).step_by(TILE) {
                    for first_inner in (0..inner.len).step_by(width) {
                        for o in first_outer..outer.len.min(first_outer + TILE) {
                            for i in first_inner..inner.len.min(first_inner + width) {
                                target(i, o).write_unaligned(source(i, o).read_unaligned());
                            }
                        }
                    }
                }
            }
        }
    }
}
