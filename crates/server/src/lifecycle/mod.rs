//! From folders to running models, and back.
//!
//! `files` reads a model's folder, and `workers` starts and supervises its workers. `loader` joins
//! the two to load one model, and `control` decides which models are loaded. All of this waits on
//! files and workers, so none of it may run on a network thread.

pub mod control;
pub mod files;
pub mod loader;
pub mod workers;
