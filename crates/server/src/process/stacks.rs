//! The Python stacks of a worker that crashes or hangs. Its `faulthandler` writes them to a pipe,
//! which needs neither the GIL nor a sound interpreter, and the server logs what comes.

use std::io;
use std::process::Command;
use std::time::Duration;

use tensorferry_core::process::pass_descriptor;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::time::timeout;

use crate::base::{Level, Shared};

/// A dump comes in many small writes, and is over once none has come for this long.
const QUIET_TIME: Duration = Duration::from_millis(50);
const MAX_DUMP_BYTES: usize = 1 << 20;

/// Gives the worker its pipe.
pub fn watch(shared: &Shared, name: &str, command: &mut Command) -> io::Result<()> {
    let (reader, writer) = io::pipe()?;
    pass_descriptor(command, "TENSORFERRY_STACKS_FD", writer.into());
    let _entered = shared.runtime.enter();
    let mut reader = pipe::Receiver::from_owned_fd(reader.into())?;
    let (log, name) = (shared.log.clone(), name.to_owned());
    shared.runtime.spawn(async move {
        let mut dump = Vec::new();
        while let Ok(1..) = reader.read_buf(&mut dump).await {
            while dump.len() < MAX_DUMP_BYTES
                && let Ok(Ok(1..)) = timeout(QUIET_TIME, reader.read_buf(&mut dump)).await
            {
            }
            let text = String::from_utf8_lossy(&dump);
            log.write(Level::Error, format_args!("[{name}] {}", text.trim()));
            dump = Vec::new();
        }
    });
    Ok(())
}
