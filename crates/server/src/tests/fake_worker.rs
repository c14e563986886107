//! A worker that is a thread. The text of its `model.py` says how it loads, and a request's id how
//! it executes.
//!
//! | Text | The worker |
//! |---|---|
//! | `broken` | fails its import |
//! | `hangs` | never ends its import |
//! | any other | answers each request with that text, as the parameter `code` |
//!
//! It exits at a request with the id `crash`, and never answers one with the id `hang`.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::{fs, thread};

use tensorferry_protocol::{Parameter, Response};

use super::{MILLISECOND, SECOND};
use crate::process::child::{Child, Spawner};
use crate::wire::channel::Channel;
use crate::wire::hooks::{Hook, HookOutput, OptionalHooks};
use crate::wire::messages::{Answer, Handshake, Order, Progress, Reply};

/// What all fake workers have done, and a way to fail them.
#[derive(Default)]
pub struct FakeWorkers {
    pub imports: AtomicUsize,
    pub running: AtomicUsize,
    pub finalized: AtomicUsize,
    pub fail_initialize: AtomicBool,
}

/// It holds how the worker ended.
#[derive(Clone, Default)]
struct FakeChild(Arc<OnceLock<&'static str>>);

impl Child for FakeChild {
    fn pid(&self) -> u32 {
        0
    }

    fn exit(&self) -> Option<String> {
        self.0.get().map(|how| how.to_string())
    }

    fn kill(&self) {
        let _ = self.0.set("was killed");
    }

    fn signal(&self, _: rustix::process::Signal) {
        self.kill();
    }
}

impl FakeWorkers {
    pub fn spawner(self: Arc<Self>) -> Spawner {
        Box::new(move |_, orders, on_exit| {
            let child = FakeChild::default();
            let (workers, their_child) = (self.clone(), child.clone());
            workers.running.fetch_add(1, SeqCst);
            thread::spawn(move || {
                workers.work(&orders, &their_child);
                let _ = their_child.0.set("exited");
                on_exit();
                workers.running.fetch_sub(1, SeqCst);
            });
            Ok(Box::new(child))
        })
    }

    fn work(&self, orders: &Channel, child: &FakeChild) {
        let Handshake { replies, .. } = orders.recv(30 * SECOND).unwrap().unwrap();
        let mut code = String::new();
        while child.exit().is_none() {
            let reply = match orders.recv(MILLISECOND).unwrap() {
                None => continue,
                Some(Order::Hook(Hook::Load(arguments))) => {
                    code = fs::read_to_string(arguments.file).unwrap();
                    self.imports.fetch_add(1, SeqCst);
                    match &*code {
                        "hangs" => continue,
                        "broken" => Reply::Hook(Err("SyntaxError".into())),
                        _ => Reply::Hook(Ok(HookOutput::Imported(OptionalHooks::default()))),
                    }
                }
                Some(Order::Hook(Hook::Initialize(_))) if self.fail_initialize.load(SeqCst) => {
                    Reply::Hook(Err("no weights".into()))
                }
                Some(Order::Hook(Hook::Finalize)) => {
                    self.finalized.fetch_add(1, SeqCst);
                    return replies.send_control(&Reply::Hook(Ok(HookOutput::Done))).unwrap();
                }
                Some(Order::Hook(_)) => Reply::Hook(Ok(HookOutput::Done)),
                Some(Order::Execute(_, mut requests)) => {
                    let (number, mut request) = requests.remove(0);
                    match &*request.id {
                        "crash" => return,
                        "hang" => continue,
                        _ => request.inputs[0].name = "y".into(),
                    }
                    let parameters = vec![("code".into(), Parameter::Text(code.clone()))];
                    let outcome = Some(Ok(Response { parameters, outputs: request.inputs }));
                    let answer = Answer { request: number, outcome, last: true };
                    Reply::Answers(vec![answer], Some(Progress::Returned))
                }
            };
            replies.send_control(&reply).unwrap();
        }
    }
}
