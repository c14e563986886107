//! The same few thousand mutations of each target's seeds, on every run.

use std::panic::catch_unwind;

use tensorferry_fuzz::TARGETS;

const ROUNDS: usize = 10_000;

const EDGES: [&[u8]; 8] = [
    b"",
    b"0",
    b"-1",
    b"4294967296",
    b"9223372036854775807",
    b"\xc3\xa9",
    b"\xff\xff\xff\x3f",
    b"\xff\xff\xff\xff\xff\xff\xff\xff\x7f",
];

/// Xorshift, which no new version of a dependency can change.
struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        self.0 as usize % bound
    }

    fn pick<'a, T>(&mut self, items: &'a [T]) -> &'a T {
        &items[self.below(items.len())]
    }

    fn mutant(&mut self, seeds: &[Vec<u8>]) -> Vec<u8> {
        let mut bytes = self.pick(seeds).clone();
        for _ in 0..=self.below(2) {
            let other = self.pick(seeds);
            let piece = match self.below(3) {
                0 => vec![self.below(256) as u8],
                1 => self.pick(&EDGES).to_vec(),
                _ => other
                    .iter()
                    .skip(self.below(other.len()))
                    .take(self.below(24))
                    .copied()
                    .collect(),
            };
            let start = self.below(bytes.len() + 1);
            let replaced = *self.pick(&[0, 1, piece.len()]);
            bytes.splice(start..bytes.len().min(start + replaced), piece);
        }
        bytes
    }
}

#[test]
fn mutations_of_the_seeds_keep_every_property() {
    for target in TARGETS {
        let (name, seeds, mut random) = (target.name, (target.seeds)(), Random(1));
        let run = |input: &Vec<u8>| {
            let outcome = catch_unwind(|| target.run(input));
            outcome.unwrap_or_else(|_| panic!("{name} failed on b\"{}\"", input.escape_ascii()))
        };
        assert!(seeds.iter().all(run), "{name} refuses one of its seeds");
        let mutants = (0..ROUNDS).map(|_| random.mutant(&seeds));
        let accepted = mutants.filter(|mutant| !seeds.contains(mutant)).filter(run).count();
        assert!((ROUNDS / 100..ROUNDS * 9 / 10).contains(&accepted), "{name} accepted {accepted}");
    }
}
