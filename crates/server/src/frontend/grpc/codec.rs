//! One encoder for the responses of every method.

use std::sync::{Arc, Mutex};

use bytes::{BufMut, Bytes};
use prost::Message;
use tensorferry_protocol::schema::{ModelInferResponse, ModelStreamInferResponse};
use tonic::Status;
use tonic::codec::{EncodeBuf, Encoder};

use crate::base::{Charge, UNCHARGED_BYTES, locked};

/// Those with tensors are encoded straight into the connection's buffer, and charged for that.
pub enum Outgoing {
    Encoded(Vec<u8>),
    Inference(ModelInferResponse, Charge),
    Streamed(ModelStreamInferResponse, Charge),
}

/// It keeps the charges for what it has encoded, until that is a frame of the body.
#[derive(Clone, Default)]
pub struct Codec(Arc<Mutex<Vec<Charge>>>);

impl Codec {
    pub fn attach_charges(&self, frame: Bytes) -> Bytes {
        if frame.len() <= UNCHARGED_BYTES {
            return frame;
        }
        locked(&self.0).drain(..).fold(frame, |frame, charge| charge.attach(frame))
    }

    fn keep(&self, charge: Charge) {
        if !charge.is_empty() {
            locked(&self.0).push(charge);
        }
    }
}

impl Encoder for Codec {
    type Item = Outgoing;
    type Error = Status;

    fn encode(&mut self, item: Outgoing, buffer: &mut EncodeBuf) -> Result<(), Status> {
        match item {
            Outgoing::Encoded(bytes) => buffer.put_slice(&bytes),
            Outgoing::Inference(message, charge) => {
                message.encode_raw(buffer);
                self.keep(charge);
            }
            Outgoing::Streamed(message, charge) => {
                message.encode_raw(buffer);
                self.keep(charge);
            }
        }
        Ok(())
    }
}
