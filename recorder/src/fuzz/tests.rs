//! Runs the fuzz targets on seeded mutations of valid inputs. Recordings are left to the end-to-end
//! tests.

use std::{env, panic};

use fastrand::Rng;

use super::*;
use crate::synthetic::{Dump, Tables, binary_with, build};

/// Runs `target` on every prefix of each input, and on splices and changed bytes.
fn survives_mutations(target: fn(&[u8]), inputs: &[&[u8]]) {
    let seed = env::var("RECORDER_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut random = Rng::with_seed(seed);
    let check = |bytes: &[u8]| {
        assert!(panic::catch_unwind(|| target(bytes)).is_ok(), "{}", bytes.escape_ascii());
    };
    for input in inputs {
        for len in 0..=input.len() {
            check(&input[..len]);
        }
    }
    for _ in 0..5000 {
        let mut bytes = random.choice(inputs).unwrap().to_vec();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..bytes.len());
            let donor = random.choice(inputs).unwrap();
            if random.bool() {
                bytes[at] = random.u8(..);
            } else {
                let piece = donor[random.usize(..donor.len())..].iter().take(random.usize(1..12));
                bytes.splice(at..random.usize(at..=bytes.len().min(at + 4)), piece.copied());
            }
        }
        check(&bytes);
    }
}

#[test]
fn mutated_filters() {
    let inputs: [&[u8]; 3] = [
        b"cpu in {1, 3..5} || !(period >= 0xffffffffffffffff && addr < 4k), pid != 7",
        b"comm ~ \"w[a-z]*?\" and not stack == main or cgroup under /web",
        b"delta < -3 && path ~ '/x*' || name == \"ab\" || site & 0x10",
    ];
    survives_mutations(filter, &inputs);
}

#[test]
fn mutated_labels() {
    let inputs: [&[u8]; 3] = [
        b"q=shape(*(arg3 + 0xffffffffffffffff - 8), u16(arg3[-2]))",
        b"n=str(((struct order *)&table[3])->item.name, 40)",
        b"x=hex(i32(**(&arg3[1] + 1)))",
    ];
    survives_mutations(label, &inputs);
}

#[test]
fn mutated_events() {
    let inputs: [&[u8]; 3] = [
        b"{cycles,page-faults/period=100,name='x'/u}:kpp,r1a8",
        b"cpu_core/event=0xfff,ldlat=18446744073709551615/P,mem-loads",
        b"mem:0x1000/8:rw,L1-dcache-load-misses",
    ];
    survives_mutations(events, &inputs);
}

#[test]
fn mutated_tracepoint_formats() {
    survives_mutations(tracepoint, &[&[FORMAT.as_bytes(), b"\0", RAW].concat()]);
}

#[test]
fn mutated_btf() {
    let strings = b"\0outer\0a\0b\0f\0";
    #[rustfmt::skip]
    let words: [u32; 24] = [
        0x1_eb9f, 24, 0, 72, 72, strings.len() as u32,
        11, 12 << 24, 0,
        0, 5 << 24 | 1, 8,  9, 1, 0,
        1, 4 << 24 | 2, 24,  7, 1, 0,  0, 2, 128,
    ];
    let bytes = [words.map(u32::to_le_bytes).as_flattened(), strings].concat();
    assert_eq!(Btf::parse(&bytes).unwrap().offset("outer", "b"), Some(16));
    survives_mutations(btf, &[&bytes]);
}

#[test]
fn mutated_binaries() {
    let file = tempfile::NamedTempFile::new().unwrap();
    binary_with(file.path(), ["poke", "main"], build(1), Tables::X86_64);
    survives_mutations(binary, &[&fs::read(file.path()).unwrap()]);
}

#[test]
fn mutated_text_tables() {
    let inputs: [&[u8]; 2] = [
        b"10 8 f\n0x14 ffffffffffffffff void a.B.c(int)\n",
        b"1000 T _text\n9000 t probe\t[ext4]\n",
    ];
    survives_mutations(text_table, &inputs);
}

#[test]
fn mutated_jitdumps() {
    let mut dump = Dump::new(false, 0);
    dump.load(1, 0x10, 8, "f").load(2, 0x14, 8, "g a.js:1").move_code(3, 0x14, 0x10, 8);
    survives_mutations(jitdump, &[&dump.bytes]);
}
