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

/// The shortest such block, if any. `lowest` is the address of the tensors' lowest element.
pub fn repitch(tensors: &[&Tensor], lowest: Address) -> Option<Repitched> {
    let steps = |it: &&Tensor| -> Dims<_> {
        it.strides().iter().map(|stride| stride.unsigned_abs() * it.dtype().size()).collect()
    };
    let mut pitches: Vec<_> = tensors.iter().flat_map(steps).filter(|&pitch| pitch > 0).collect();
    pitches.sort_unstable();
    pitches.dedup();
    pitches
        .into_iter()
        .filter_map(|pitch| with_pitch(tensors, lowest, pitch))
        .min_by_key(|it| it.len)
}

fn with_pitch(tensors: &[&Tensor], lowest: Address, pitch: usize) -> Option<Repitched> {
    let widest = tensors.iter().map(|it| it.dtype().size()).max()?;
    let rows = |it: &Tensor, stride: isize| {
        let step = stride * it.dtype().size() as isize;
        (step % pitch as isize == 0).then(|| step / pitch as isize)
    };
    let first = |it: &Tensor| it.data_ptr() as Address - lowest;
    let mut width = 0;
    for it in tensors {
        let inner: Dims<_> = it.strides().iter().map(|&s| rows(it, s).map_or(s, |_| 0)).collect();
        let within = Layout::strided(it.shape(), &inner, it.dtype()).ok()?.span();
        let column = first(it) % pitch;
        column
            .checked_add_signed(within.start)
            .filter(|_| column.is_multiple_of(it.dtype().size()))?;
        width = (column + within.end as usize).next_multiple_of(widest).max(width);
    }
    (width < pitch).then_some(())?;
    let place = |it: &&Tensor| {
        let per_row = (width / it.dtype().size()) as isize;
        let strides: Dims<_> =
            it.strides().iter().map(|&s| rows(it, s).map_or(s, |n| n * per_row)).collect();
        let offset = first(it) / pitch * width + first(it) % pitch;
        Some((offset, Layout::strided(it.shape(), &strides, it.dtype()).ok()?))
    };
    let views: Vec<_> = tensors.iter().map(place).collect::<Option<_>>()?;
    let len = views.iter().map(|(offset, layout)| offset + layout.span().end as usize).max()?;
    Some(Repitched { len, views })
}
