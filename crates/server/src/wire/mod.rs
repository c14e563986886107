//! What passes between the server and a worker. Both ends are built from these files.

pub mod bls;
pub mod channel;
pub mod hooks;
pub mod lazy_input;
pub mod messages;
pub mod payload;
pub mod questions;
pub mod spin_wait;

pub use self::bls::{BlockedReport, BlsMessage, BlsRequest};
pub use self::channel::{CONTROL_BYTES, Channel, PID_SHIFT};
pub use self::hooks::{Hook, HookOutput, ImportArguments, OptionalHooks};
pub use self::messages::{
    Answer, Handshake, Notice, Order, Progress, Reply, WARMUP_BATCH, WorkerAddress,
};
pub use self::payload::{INLINE_BYTES, Payload, dtype_of, host_bytes};
pub use self::questions::{
    MetricKind, MetricLabels, MetricOp, Question, QuestionResult, SeriesDefinition,
};
pub use self::spin_wait::SpinWait;
