//! Shapes and strides, and the arithmetic on them.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use crate::{DType, Error, Result};

/// One value for each dimension.
pub type Dims<T> = SmallVec<[T; 4]>;

/// Where a tensor's elements lie, relative to the first.
///
/// Construction proves that every size and offset fits an `isize`, so nothing here overflows.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    dtype: DType,
    shape: Dims<usize>,
    strides: Dims<isize>,
}

/// A derived `clone` would copy element by element, and this is on the path of every message.
impl Clone for Layout {
    fn clone(&self) -> Self {
        let (shape, strides) = (Dims::from_slice(&self.shape), Dims::from_slice(&self.strides));
        Self { dtype: self.dtype, shape, strides }
    }
}

impl Layout {
    /// Row-major, with no gaps.
    pub fn contiguous(shape: &[usize], dtype: DType) -> Result<Self> {
        check_size(shape, dtype)?;
        Ok(Self::row_major(shape, dtype))
    }

    /// Any strides, counted in elements. They may be zero or negative.
    pub fn strided(shape: &[usize], strides: &[isize], dtype: DType) -> Result<Self> {
        if shape.len() != strides.len() {
            let text = format!("shape {shape:?} and strides {strides:?} differ in length");
            return Err(Error::Invalid(text));
        }
        check_size(shape, dtype)?;
        let item = dtype.size() as isize;
        let reach = shape.iter().zip(strides).try_fold(item, |reach, (&len, &stride)| {
            let step = stride.checked_mul(item)?.checked_abs()?;
            reach.checked_add(step.checked_mul(len.saturating_sub(1) as isize)?)
        });
        match reach {
            Some(_) => Ok(Self {
                dtype,
                shape: Dims::from_slice(shape),
                strides: Dims::from_slice(strides),
            }),
            None => Err(Error::Invalid(format!(
                "strides {strides:?} overflow the address space for shape {shape:?} of {dtype}"
            ))),
        }
    }

    fn row_major(shape: &[usize], dtype: DType) -> Self {
        let mut layout =
            Self { dtype, shape: Dims::from_slice(shape), strides: smallvec![1; shape.len()] };
        layout.pack((0..shape.len()).rev());
        layout
    }

    /// Gives `dims`, innermost first, strides that leave no gaps.
    fn pack(&mut self, dims: impl Iterator<Item = usize>) {
        let mut stride = 1;
        for dim in dims {
            self.strides[dim] = stride;
            stride *= self.shape[dim].max(1) as isize;
        }
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The step of each dimension, in elements.
    pub fn strides(&self) -> &[isize] {
        &self.strides
    }

    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.shape.iter().product()
    }

    /// The number of elements times their size.
    pub fn nbytes(&self) -> usize {
        self.numel() * self.dtype.size()
    }

    /// The bytes from the lowest element to the end of the highest, relative to the first.
    pub fn span(&self) -> Range<isize> {
        let item = self.dtype.size() as isize;
        let mut span = 0..item;
        for (&len, &stride) in self.shape.iter().zip(&self.strides) {
            match (len, stride < 0) {
                (0, _) => return 0..0,
                (_, true) => span.start += (len as isize - 1) * stride * item,
                (_, false) => span.end += (len as isize - 1) * stride * item,
            }
        }
        span
    }

    /// Whether the elements lie in row-major order with no gaps.
    pub fn is_contiguous(&self) -> bool {
        self.numel() == 0 || self.is_packed((0..self.shape.len()).rev())
    }

    /// Whether they lie in column-major order with no gaps, and that is not row-major too.
    pub fn is_column_major(&self) -> bool {
        !self.is_contiguous() && self.is_packed(0..self.shape.len())
    }

    /// Whether the elements fill their span, in any order of dimensions.
    pub fn is_dense(&self) -> bool {
        self.is_contiguous() || self.is_packed(self.moving_dims().into_iter())
    }

    fn is_packed(&self, dims: impl Iterator<Item = usize>) -> bool {
        let mut expected = 1;
        dims.filter(|&dim| self.shape[dim] != 1).all(|dim| {
            let packed = self.strides[dim] == expected;
            expected *= self.shape[dim] as isize;
            packed
        })
    }

    /// The dimensions that are not broadcast, innermost first.
    fn moving_dims(&self) -> Dims<usize> {
        let mut dims: Dims<usize> =
            (0..self.shape.len()).rev().filter(|&dim| self.strides[dim] != 0).collect();
        dims.sort_by_key(|&dim| self.strides[dim].unsigned_abs());
        dims
    }

    /// A layout of this shape in row-major order.
    pub fn to_contiguous(&self) -> Self {
        Self::row_major(&self.shape, self.dtype)
    }

    /// A place of its own for each element, in this layout's order if that has no gaps.
    pub fn for_copy(&self) -> Self {
        let keeps = self.is_dense() && self.span().len() == self.nbytes();
        if keeps { self.clone() } else { self.to_contiguous() }
    }

    /// The smallest layout for a copy. It keeps the order of dimensions (channels-last stays so)
    /// and what is broadcast or overlapping, and has no negative stride.
    pub fn compact(&self) -> Self {
        let forward = self.strides.iter().all(|&stride| stride >= 0);
        let mut packed = self.clone();
        if !(forward && self.is_dense()) {
            packed.pack(self.moving_dims().into_iter());
        }
        let overlaps = forward && self.span().len() < packed.span().len();
        if overlaps { self.clone() } else { packed }
    }

    /// The dimensions of a walk over this layout and `other`, which has the same shape: innermost
    /// first, and as few and as long as both layouts allow.
    pub(crate) fn rows(&self, other: &Self) -> Dims<Row> {
        let item = self.dtype.size() as isize;
        let mut dims: Dims<Row> = (0..self.shape.len())
            .map(|dim| Row {
                len: self.shape[dim],
                step: (self.strides[dim] * item, other.strides[dim] * item),
            })
            .filter(|row| row.len > 1 && row.step != (0, 0))
            .collect();
        dims.sort_by_key(|row| row.step.1.unsigned_abs());
        dims.dedup_by(|outer, inner| {
            let len = inner.len as isize;
            let continues =
                outer.step == (inner.step.0.wrapping_mul(len), inner.step.1.wrapping_mul(len));
            if continues {
                inner.len *= outer.len;
            }
            continues
        });
        dims
    }

    /// Calls `visit(ours, theirs, row)` for each innermost row of that walk. Offsets are in bytes.
    pub(crate) fn for_each_row(&self, other: &Self, mut visit: impl FnMut(isize, isize, Row)) {
        if self.numel() == 0 {
            return;
        }
        let (item, dims) = (self.dtype.size() as isize, self.rows(other));
        let single = Row { len: 1, step: (item, item) };
        let (&row, outer) = dims.split_first().unwrap_or((&single, &[]));
        offsets(outer).for_each(|(ours, theirs)| visit(ours, theirs, row));
    }

    /// Calls `visit` with each run of adjacent bytes, relative to the first element.
    pub fn for_each_run(&self, mut visit: impl FnMut(Range<isize>)) {
        let item = self.dtype.size() as isize;
        self.for_each_row(self, |start, _, row| match row.step.0 == item {
            true => visit(start..start + row.len as isize * item),
            false => (0..row.len as isize)
                .map(|index| start + index * row.step.0)
                .for_each(|at| visit(at..at + item)),
        });
    }
}

/// One dimension of a walk over two layouts: its length and its step in bytes in each.
#[derive(Clone, Copy)]
pub(crate) struct Row {
    pub len: usize,
    pub step: (isize, isize),
}

/// The pair of offsets at each step of a walk, starting from zero.
pub(crate) fn offsets(dims: &[Row]) -> impl Iterator<Item = (isize, isize)> {
    let mut index: Dims<usize> = smallvec![0; dims.len()];
    std::iter::successors(Some((0, 0)), move |&(mut ours, mut theirs)| {
        for (position, dim) in index.iter_mut().zip(dims) {
            if *position + 1 < dim.len {
                *position += 1;
                return Some((ours + dim.step.0, theirs + dim.step.1));
            }
            let back = std::mem::take(position) as isize;
            (ours, theirs) = (ours - dim.step.0 * back, theirs - dim.step.1 * back);
        }
        None
    })
}

fn check_size(shape: &[usize], dtype: DType) -> Result<()> {
    let bytes = shape.iter().try_fold(dtype.size(), |bytes, &len| bytes.checked_mul(len.max(1)));
    match bytes {
        Some(bytes) if isize::try_from(bytes).is_ok() => Ok(()),
        _ => Err(Error::Invalid(format!("shape {shape:?} of {dtype} overflows the address space"))),
    }
}
