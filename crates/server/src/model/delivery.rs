//! Outputs that a client wants in another form: in its shared memory, or as their top classes.

use std::collections::HashMap;
use std::sync::Arc;

use tensorferry_protocol::{Delivery, Response, Result, classify};

use super::Model;
use crate::base::block_if_large;
use crate::shm::{RegionSlice, Regions};
use crate::wire::Payload;

/// The names of the classes, for each output that has them.
pub type Labels = HashMap<String, Arc<[String]>>;

/// Those of one request, by output.
pub struct Deliveries(HashMap<String, Target>);

enum Target {
    Shared(RegionSlice),
    Classes(usize),
}

impl Deliveries {
    /// Finds the regions now, so that one registered later under the same name is not written.
    pub fn new(wanted: Vec<(String, Delivery)>, regions: &Regions) -> Result<Self> {
        let targets = wanted.into_iter().map(|(name, delivery)| match delivery {
            Delivery::Shared(span) => Ok((name, Target::Shared(regions.slice(span)?))),
            Delivery::Classes(count) => Ok((name, Target::Classes(count))),
        });
        targets.collect::<Result<_>>().map(Self)
    }

    /// An output that was written to shared memory keeps its description, and has no elements.
    pub fn make(
        &self,
        mut response: Response<Payload>,
        model: &Model,
    ) -> Result<Response<Payload>> {
        for mut output in std::mem::take(&mut response.outputs) {
            match self.0.get(&output.name) {
                None => {}
                Some(Target::Shared(slice)) => {
                    slice.check_room(&output)?;
                    let nothing = Payload::Inline(<_>::default());
                    slice.write(std::mem::replace(&mut output.data, nothing))?;
                }
                Some(&Target::Classes(count)) => {
                    let scores = output.try_map(|it| it.into_bytes(&model.shared.arena))?;
                    let labels = model.labels.get(&scores.name).map_or(&[][..], |it| it);
                    let is_batched = model.signature.max_batch_size > 0;
                    let classes = block_if_large(scores.data.len(), || {
                        classify(scores, is_batched, count, labels)
                    });
                    output = classes?.try_map(|it| Result::<_>::Ok(Payload::Inline(it)))?;
                }
            }
            response.outputs.push(output);
        }
        Ok(response)
    }
}
