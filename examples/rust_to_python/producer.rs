//! Draws frames straight into the arena and feeds them to a Python program.
//!
//!     cargo run --example producer -- .venv/bin/python examples/rust_to_python/consumer.py

use std::env;
use std::error::Error;
use std::process::Command;
use std::time::Duration;

use tensorferry::{Arena, Copying, DType, Device, Queue, Value};

/// Nothing tells a queue that its consumer has died, so never wait on it for ever.
const TIMEOUT: Duration = Duration::from_secs(60);

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = env::args_os().skip(1);
    let mut consumer = Command::new(arguments.next().ok_or("usage: producer PYTHON SCRIPT")?);
    consumer.args(arguments);

    let arena = Arena::new()?;
    let (frames, replies) = (Queue::new(&arena, 4)?, Queue::new(&arena, 0)?);
    let mut consumer = frames.spawn(consumer)?;
    let send = |message: Value| frames.put_with(message, Copying::Never, Some(TIMEOUT));
    send(replies.clone().into())?;

    for number in 0..100 {
        let mut pixels = arena.empty(&[1080, 1920, 3], DType::UInt8, Device::cpu())?;
        // SAFETY: the tensor is new, so nobody else has it yet.
        unsafe { pixels.as_mut_slice::<u8>()? }.fill(number as u8);
        send(Value::dict([("number", Value::Int(number)), ("pixels", pixels.into())]))?;
    }
    send(Value::None)?;

    let good = i64::try_from(replies.get_timeout(TIMEOUT)?)?;
    consumer.wait()?;
    println!("Python checked {good} frames; {} bytes were copied", arena.stats()?.copied_bytes);
    Ok(())
}
