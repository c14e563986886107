//! Leaving out the gaps of views that overlap, such as a few columns of a wide matrix.
//!
//! Seen as rows of some pitch, such views may use only the first bytes of each row. The same views
//! over shorter rows then share exactly the elements that they did.

use tensorferry_core::{Address, Dims, Layout, Tensor};

pub struct Repitched {
    pub len: usize,
    /// The offset and layout of each tensor.
    pub views: Vec<(usize, Layout)>,
}

/// The shortest block that has the tensors at a shorter pitch, if any. `lowest` is the address of
/// their lowest element.
pub fn repitch(tensors: &[&Tensor], lowest: Address) -> Option<Repitched> {
    let steps = |tensor: &&Tensor| -> Dims<_> {
        tensor
            .strides()
            .iter()
            .map(|stride| stride.unsigned_abs() * tensor.dtype().size())
            .collect()
    };
    let mut pitches: Vec<_> = tensors.iter().flat_map(steps).filter(|&pitch| pitch > 0).collect();
    pitches.sort_unstable();
    pitches.dedup();
    pitches
        .into_iter()
        .filter_map(|pitch| with_pitch(tensors, lowest, pitch))
        .min_by_key(|block| block.len)
}

fn with_pitch(tensors: &[&Tensor], lowest: Address, pitch: usize) -> Option<Repitched> {
    let widest = tensors.iter().map(|tensor| tensor.dtype().size()).max()?;
    let rows = |tensor: &Tensor, stride: isize| {
        let step = stride * tensor.dtype().size() as isize;
        (step % pitch as isize == 0).then(|| step / pitch as isize)
    };
    let first = |tensor: &Tensor| tensor.data_ptr() as Address - lowest;
    let mut width = 0;
    for tensor in tensors {
        let inner: Dims<_> =
            tensor.strides().iter().map(|&s| rows(tensor, s).map_or(s, |_| 0)).collect();
        let within = Layout::strided(tensor.shape(), &inner, tensor.dtype()).ok()?.span();
        let column = first(tensor) % pitch;
        column
            .checked_add_signed(within.start)
            .filter(|_| column.is_multiple_of(tensor.dtype().size()))?;
        width = (column + within.end as usize).next_multiple_of(widest).max(width);
    }
    if width >= pitch {
        return None;
    }
    let view = |tensor: &&Tensor| {
        let per_row = (width / tensor.dtype().size()) as isize;
        let strides: Dims<_> =
            tensor.strides().iter().map(|&s| rows(tensor, s).map_or(s, |n| n * per_row)).collect();
        let offset = first(tensor) / pitch * width + first(tensor) % pitch;
        Some((offset, Layout::strided(tensor.shape(), &strides, tensor.dtype()).ok()?))
    };
    let views: Vec<_> = tensors.iter().map(view).collect::<Option<_>>()?;
    let len = views.iter().map(|(offset, layout)| offset + layout.span().end as usize).max()?;
    Some(Repitched { len, views })
}
