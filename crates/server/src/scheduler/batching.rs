//! Dynamic batching: how many of the waiting requests make the next call of `execute`.

use std::time::{Duration, Instant};

use super::microseconds;

pub struct Batching {
    /// In rising order.
    preferred: Vec<usize>,
    max: usize,
    delay: Duration,
}

#[derive(Debug, PartialEq)]
pub enum Decision {
    Take(usize),
    /// Unless more requests come first.
    WaitUntil(Instant),
}

impl Batching {
    pub fn new(preferred: &[i32], max: usize, delay_microseconds: u64) -> Self {
        let mut preferred: Vec<_> = preferred.iter().map(|&size| size as usize).collect();
        preferred.sort_unstable();
        Self { preferred, max, delay: microseconds(delay_microseconds) }
    }

    /// `waiting` has the batch size of each request, oldest first, or `None` for one that cannot
    /// share a batch with the oldest, which came at `since`.
    pub fn decide(
        &self,
        waiting: impl Iterator<Item = Option<usize>>,
        since: Instant,
        now: Instant,
    ) -> Decision {
        let largest = self.preferred.last().copied().unwrap_or(self.max);
        let (mut count, mut total, mut preferred, mut closed) = (0, 0, None, false);
        for size in waiting {
            // Past the largest preferred size, go on only if none was met on the way.
            let room = if preferred.is_some() { largest } else { self.max };
            let Some(sum) = size.map(|size| total + size).filter(|&sum| sum <= room) else {
                closed = true;
                break;
            };
            (count, total) = (count + 1, sum);
            preferred = self.preferred.contains(&total).then_some(count).or(preferred);
        }
        let due = since + self.delay;
        match preferred {
            _ if !self.delay.is_zero() && now >= due => Decision::Take(count),
            Some(count) => Decision::Take(count),
            None if closed || total >= largest || now >= due => Decision::Take(count),
            None => Decision::WaitUntil(due),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DELAY: Duration = Duration::from_millis(5);

    /// A size of zero stands for a request of another shape.
    fn decide(preferred: &[usize], sizes: &[usize], waited: Duration) -> Option<usize> {
        let batching = Batching { preferred: preferred.into(), max: 8, delay: DELAY };
        let (since, sizes) = (Instant::now(), sizes.iter().map(|&it| (it > 0).then_some(it)));
        match batching.decide(sizes, since, since + waited) {
            Decision::Take(count) => Some(count),
            Decision::WaitUntil(due) => {
                assert_eq!(due, since + DELAY);
                None
            }
        }
    }

    #[test]
    fn a_batch_waits_for_a_preferred_size_until_the_delay_is_over() {
        assert_eq!(decide(&[4], &[1, 2], Duration::ZERO), None);
        assert_eq!(decide(&[4], &[1, 2], DELAY), Some(2));
    }

    #[test]
    fn the_largest_preferred_size_that_can_be_met_is_taken() {
        assert_eq!(decide(&[2, 4], &[1; 7], Duration::ZERO), Some(4));
        assert_eq!(decide(&[2, 4], &[1; 3], Duration::ZERO), Some(2));
    }

    #[test]
    fn a_batch_that_cannot_grow_does_not_wait() {
        assert_eq!(decide(&[8], &[5, 4], Duration::ZERO), Some(1));
        assert_eq!(decide(&[8], &[1, 1, 0, 1], Duration::ZERO), Some(2));
        assert_eq!(decide(&[4], &[6], Duration::ZERO), Some(1));
    }
}
