//! The tensors that the server keeps for a sequence, from one request to the next.

use tensorferry_protocol::config::State;
use tensorferry_protocol::{Request, Response, Result, Signature, Tensor};

use crate::wire::Payload;

/// The tensors of one sequence, in the order of the config and under the names of the inputs.
pub type Values = Vec<Tensor<Payload>>;

/// What a model's config says of its state.
#[derive(Default)]
pub struct States {
    pub declared: Vec<State>,
    pub initial: Values,
}

impl States {
    /// Gives a request the state, and asks for the next. Returns the names of the state's outputs
    /// that the client is not to see.
    pub fn attach(
        &self,
        values: &Values,
        request: &mut Request<Payload>,
        signature: &Signature,
    ) -> Vec<String> {
        // The values must outlast a model that writes its inputs and then fails.
        request.inputs.extend(values.iter().cloned().map(shared));
        let outputs = self.declared.iter().map(|state| &state.output);
        if request.outputs.is_empty() {
            return outputs.filter(|name| signature.output(name).is_none()).cloned().collect();
        }
        let hidden: Vec<_> = outputs.filter(|it| !request.outputs.contains(it)).cloned().collect();
        request.outputs.extend(hidden.clone());
        hidden
    }

    /// Takes the next state from a response: all that it has, or nothing.
    pub fn update(
        &self,
        values: &mut Values,
        response: &mut Response<Payload>,
        hidden: &[String],
    ) -> Result<()> {
        let mut next = values.clone();
        for (state, value) in self.declared.iter().zip(&mut next) {
            if let Some(output) = response.outputs.iter_mut().find(|it| it.name == state.output) {
                state.check(output)?;
                output.data.mark_shared();
                *value = Tensor { name: state.initial.name.clone(), ..output.clone() };
            }
        }
        response.outputs.retain(|output| !hidden.contains(&output.name));
        *values = next;
        Ok(())
    }
}

fn shared(mut tensor: Tensor<Payload>) -> Tensor<Payload> {
    tensor.data.mark_shared();
    tensor
}
