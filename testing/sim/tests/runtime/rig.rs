//! What the tests share.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicUsize};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use tensorferry::{Abilities, DType, Device, DeviceType, Error, Result, Stream, Tensor};
use tensorferry_sim::{Gate, Options, Sim};

/// Only a hang takes this long, however busy the machine is.
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// Time for something that must not happen to show that it does.
pub const SHORT_DELAY: Duration = Duration::from_millis(20);

pub const LEN: usize = 256;
pub const OLD: u8 = 1;
pub const NEW: u8 = 7;

/// A backend of two devices that no other test uses.
pub struct Rig {
    pub sim: Sim,
    pub kind: DeviceType,
    pub device: Device,
    pub second: Device,
}

impl Rig {
    pub fn new() -> Self {
        Self::with(|_| ())
    }

    pub fn able(abilities: Abilities) -> Self {
        Self::with(|it| it.abilities = abilities)
    }

    pub fn with(change: impl FnOnce(&mut Options)) -> Self {
        static MADE: AtomicUsize = AtomicUsize::new(0);
        let mut options = Options::named(&format!("sim{}", MADE.fetch_add(1, SeqCst)));
        change(&mut options);
        let sim = Sim::new(options);
        let kind = tensorferry::register_backend(sim.clone()).unwrap();
        Self { sim, kind, device: kind.device(0).unwrap(), second: kind.device(1).unwrap() }
    }

    pub fn stream(&self) -> Stream {
        Stream::new(self.device).unwrap()
    }

    pub fn hold(&self, stream: &Stream) -> Gate {
        self.sim.hold(stream.device().index(), stream.raw(), TIMEOUT).unwrap()
    }

    /// A kernel, of which the runtime knows nothing.
    pub fn fill(&self, stream: &Stream, tensor: &Tensor, byte: u8) {
        let (index, at) = (stream.device().index(), tensor.data_ptr() as usize);
        self.sim.fill(index, stream.raw(), at, tensor.nbytes(), byte).unwrap();
    }

    pub fn fail(&self, stream: &Stream) {
        let kernel = |_: &_| Err(Error::Device("a kernel went wrong".into()));
        self.sim.launch(stream.device().index(), stream.raw(), kernel).unwrap();
    }
}

pub fn filled(device: Device, byte: u8) -> Tensor {
    let tensor = Tensor::empty(&[LEN], DType::UInt8, device).unwrap();
    tensor.copy_from_slice(&[byte; LEN]).unwrap();
    tensor
}

/// A copy on the current streams, and the stream after which it is ready.
pub fn snapshot(tensor: &Tensor, device: Device) -> Result<(Tensor, Stream)> {
    let copy = Tensor::empty(tensor.shape(), tensor.dtype(), device)?;
    copy.copy_from(tensor).map(|()| (copy, device.current_stream()))
}

/// A tensor of `OLD` bytes, and a stream that is held back from overwriting them.
pub struct Race {
    pub rig: Rig,
    pub tensor: Tensor,
    pub writer: Stream,
}

/// Checks that what `read` gives has the new bytes, and that it has not once the backend's waits
/// are taken out. The writer is then held until the reading is over, so timing plays no part.
#[track_caller]
pub fn assert_ordered(abilities: Abilities, read: impl Fn(&Race) -> Result<(Tensor, Stream)>) {
    // Each race has a byte of its own, which no cached block can have from an earlier one.
    static BYTE: AtomicU8 = AtomicU8::new(100);
    for waits in [true, false] {
        let byte = BYTE.fetch_add(1, SeqCst);
        let rig = Rig::able(abilities);
        let race = Race { tensor: filled(rig.device, OLD), writer: rig.stream(), rig };
        let Race { rig, tensor, writer } = &race;
        let _gate =
            rig.sim.hold(0, writer.raw(), if waits { SHORT_DELAY } else { TIMEOUT }).unwrap();
        rig.fill(writer, tensor, byte);
        rig.sim.skip_waits(!waits);
        let (seen, reader) = read(&race).unwrap();
        rig.sim.skip_waits(false);
        reader.synchronize().unwrap();
        assert_eq!(seen.to_vec::<u8>().unwrap() == [byte; LEN], waits, "with waits: {waits}");
    }
}

#[track_caller]
pub fn assert_fails<T>(outcome: Result<T>, words: &[&str]) {
    let text = outcome.err().expect("it succeeded").to_string();
    assert!(words.iter().all(|word| text.contains(word)), "{text:?} lacks one of {words:?}");
}

#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !condition() {
        assert!(Instant::now() < deadline, "the condition never came true");
        thread::sleep(Duration::from_millis(1));
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// The smallest executor. It fails if a wake-up is lost.
pub fn block_on<F: IntoFuture>(future: F) -> F::Output {
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    let mut future = std::pin::pin!(future.into_future());
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return output;
        }
        let parked = Instant::now();
        thread::park_timeout(TIMEOUT);
        assert!(parked.elapsed() < TIMEOUT, "nobody woke the future");
    }
}
