//! The bytes that describe a tensor which a ticket carries.

use std::sync::LazyLock;

use tensorferry_core::{DType, Device, Tensor};
use tensorferry_ipc::{Arena, Queue, RedeemedTicket, Ticket};

use crate::Target;

struct Fixture {
    redeemed: RedeemedTicket,
    carried: Tensor,
    views: Vec<Vec<u8>>,
    /// Blocks that no view may reach: one that is not carried, and one that is no tensor.
    _others: (Tensor, Queue),
}

static FIXTURE: LazyLock<Fixture> = LazyLock::new(|| {
    let arena = Arena::with_limit(16 << 20).unwrap();
    let [private, carried] =
        [(); 2].map(|()| arena.empty(&[4, 64], DType::Float32, Device::cpu()).unwrap());
    let (ticket, queue) = (Ticket::new(&arena).unwrap(), Queue::new(&arena, 0).unwrap());
    ticket.carry_queue(&queue).unwrap();
    let reversed = carried.view(&[2, 3, 1], &[-64, 2, 0], 128).unwrap().with_read_only(true);
    let views = [&carried, &reversed].map(|tensor| ticket.carry_tensor(tensor).unwrap()).into();
    let redeemed = RedeemedTicket::new(ticket.fd().try_clone_to_owned().unwrap(), ticket.number());
    Fixture { redeemed: redeemed.unwrap(), carried, views, _others: (private, queue) }
});

pub const TICKET: Target = Target {
    name: "ticket",
    growth: 256,
    seeds: || FIXTURE.views.clone(),
    check: |view| {
        let Ok(tensor) = FIXTURE.redeemed.tensor(view) else { return false };
        let (span, block) = (tensor.span(), FIXTURE.carried.span());
        assert!(block.start <= span.start && span.end <= block.end, "{span:?} is not in {block:?}");
        assert!(tensor.nbytes() <= isize::MAX as usize);
        true
    },
};
