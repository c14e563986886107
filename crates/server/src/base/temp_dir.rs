//! Temporary folders.

use std::io;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

/// A temporary folder that goes even if the server is killed: a shell removes it once its input,
/// which only we hold open, ends.
pub struct TempDir {
    pub path: PathBuf,
    remover: Child,
}

impl TempDir {
    pub fn new() -> io::Result<Self> {
        let folder = tempfile::Builder::new().prefix("tensorferry-").tempdir()?;
        let remover = Command::new("/bin/sh")
            .args(["-c", r#"trap '' TERM INT HUP; read -r _; rm -rf -- "$0""#])
            .arg(folder.path())
            .stdin(Stdio::piped())
            .process_group(0)
            .spawn()?;
        Ok(Self { path: folder.keep(), remover })
    }
}

impl Drop for TempDir {
    fn drop(&mut self) {
        // Waiting closes its input first.
        let _ = self.remover.wait();
    }
}
