//! The classification extension: an output's highest elements, as `value:index:label`.

use std::cmp::Ordering;

use bytes::Bytes;

use crate::types::tensor::push_string;
use crate::{DataType, Result, Tensor, invalid};

/// The `count` highest elements of the output, or of each of its rows if it `is_batched`.
pub fn classify(
    output: Tensor<Bytes>,
    is_batched: bool,
    count: usize,
    labels: &[String],
) -> Result<Tensor<Bytes>> {
    let rows = output.shape.first().copied().filter(|_| is_batched);
    let width = output.count().checked_div(rows.unwrap_or(1)).unwrap_or(0);
    let (count, mut text) = (count.min(width), Vec::new());
    macro_rules! rank {
        ($type:ty) => {{
            let (elements, _) = output.data.as_chunks();
            for row in elements.chunks(width.max(1)) {
                let values = row.iter().map(|&bytes| <$type>::from_le_bytes(bytes));
                for (index, value) in highest(values, count) {
                    let entry = match labels.get(index).filter(|label| !label.is_empty()) {
                        Some(label) => format!("{value:.6}:{index}:{label}"),
                        None => format!("{value:.6}:{index}"),
                    };
                    push_string(&mut text, entry.as_bytes())?;
                }
            }
        }};
    }
    match output.datatype {
        DataType::UInt8 => rank!(u8),
        DataType::UInt16 => rank!(u16),
        DataType::UInt32 => rank!(u32),
        DataType::UInt64 => rank!(u64),
        DataType::Int8 => rank!(i8),
        DataType::Int16 => rank!(i16),
        DataType::Int32 => rank!(i32),
        DataType::Int64 => rank!(i64),
        DataType::Fp32 => rank!(f32),
        DataType::Fp64 => rank!(f64),
        other => {
            return Err(invalid!(
                "class result not available for output due to unsupported type '{other}'"
            ));
        }
    }
    let shape = rows.into_iter().chain([count]).collect();
    Ok(Tensor { name: output.name, datatype: DataType::Bytes, shape, data: text.into() })
}

/// With their indices. Of equal ones the first comes first, and NaN comes last.
fn highest<T: PartialOrd>(values: impl Iterator<Item = T>, count: usize) -> Vec<(usize, T)> {
    let is_nan = |value: &T| value.partial_cmp(value).is_none();
    let order = |one: &(usize, T), other: &(usize, T)| -> Ordering {
        let by_value = other.1.partial_cmp(&one.1);
        by_value.unwrap_or_else(|| is_nan(&one.1).cmp(&is_nan(&other.1))).then(one.0.cmp(&other.0))
    };
    let mut all: Vec<_> = values.enumerate().collect();
    if count < all.len() {
        all.select_nth_unstable_by(count, order);
        all.truncate(count);
    }
    all.sort_unstable_by(order);
    all
}
