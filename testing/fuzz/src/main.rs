//! Runs the target in `FUZZ_TARGET` under libFuzzer, once its seeds are written to the folder in
//! `FUZZ_CORPUS`. With no target, it lists them.

#![no_main]

use std::sync::LazyLock;
use std::{env, fs, process};

use tensorferry_fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let Ok(name) = env::var("FUZZ_TARGET") else {
        for target in TARGETS {
            println!("{}", target.name);
        }
        process::exit(0)
    };
    TARGETS.iter().find(|target| target.name == name).expect("no target has that name")
});

fn write_seeds(target: &Target) {
    let Ok(folder) = env::var("FUZZ_CORPUS") else { return };
    for (index, seed) in (target.seeds)().iter().enumerate() {
        fs::write(format!("{folder}/seed-{index}"), seed).unwrap();
    }
}

libfuzzer_sys::fuzz_target!(init: write_seeds(&TARGET), |input: &[u8]| {
    TARGET.run(input);
});
