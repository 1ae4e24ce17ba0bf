//! No bytes from the job can crash a decoder, or have the join make an impossible row.

mod targets;

use std::path::Path;
use std::process::Command;
use std::{fs, panic};

use fastrand::Rng;

use self::targets::TARGETS;

const ROUNDS: usize = 4000;
const TEXTS: [&str; 3] = [
    "N2at6native29vectorized_elementwise_kernelILi4ENS0_11FillFunctorIfEESt5arrayIPcLm1EEEEviT0_T1_",
    "1000-2000 r-xp 00001000 fe:00 7   /a b/libtorch_cpu.so (deleted)\n",
    "HOME=/\0RANK=3\0",
];

/// Its addresses are its offsets, so it also serves as an image of memory.
fn bait() -> Vec<u8> {
    let library = Path::new(env!("CARGO_TARGET_TMPDIR")).join("bait.so");
    let mut gcc = Command::new("gcc");
    gcc.args(["-O2", "-shared", "-fPIC", "-nostdlib", "tests/jobs/bait.c"])
        .args([
            "-Wl,-z,max-page-size=1,-z,common-page-size=1,-z,norelro,-z,noseparate-code",
            "-o",
        ])
        .arg(&library);
    assert!(gcc.status().expect("gcc is needed").success());
    fs::read(library).unwrap()
}

fn damage(mut bytes: Vec<u8>, random: &mut Rng) -> Vec<u8> {
    for _ in 0..random.usize(1..8) {
        let at = random.usize(..bytes.len());
        let end = bytes.len().min(at + (1 << random.usize(..4)));
        match random.u8(..16) {
            0 => bytes.truncate(at + 1),
            1..5 => bytes[at..end].fill(0xff),
            5..8 => bytes[at..end].fill(0),
            _ => bytes[at] ^= random.u8(1..),
        }
    }
    bytes
}

#[test]
fn every_decoder_takes_any_bytes() {
    let (mut random, bait) = (Rng::with_seed(1), bait());
    for &(name, target) in TARGETS {
        let mut decoded = 0;
        for _ in 0..ROUNDS {
            let input = match name {
                "library" | "mapped-library" => damage(bait.clone(), &mut random),
                "text" => damage(random.choice(TEXTS).unwrap().into(), &mut random),
                _ => (0..random.usize(..2000)).map(|_| random.u8(..)).collect(),
            };
            decoded += panic::catch_unwind(|| target(&input)).unwrap_or_else(|_| {
                let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
                fs::write(&path, &input).unwrap();
                panic!("{name} failed on the bytes in {path:?}")
            });
        }
        println!("{name}: {decoded}");
        assert!(decoded >= 20, "the inputs hardly reach {name}'s decoder");
    }
}
