//! The counter-based generator behind every random op: Philox, from "Parallel Random Numbers: As Easy
//! as 1, 2, 3" (Salmon et al., 2011).
//!
//! It is a pure function of a key and a counter. So a graph needs no generator's state, and each
//! element gets the same bits on every back end and at any number of threads.

const ROUNDS: usize = 10;
/// Philox's constants: what each round multiplies by, and what it adds to the key.
const MULTIPLIERS: [u64; 2] = [0xD251_1F53, 0xCD9E_8D57];
const KEY_INCREMENTS: [u32; 2] = [0x9E37_79B9, 0xBB67_AE85];

/// The first 64 bits of Philox 4x32-10 for a counter whose upper half is zero.
#[inline]
pub fn philox(key: i64, counter: i64) -> i64 {
    let mut key = low_and_high(key as u64);
    let [counter_low, counter_high] = low_and_high(counter as u64);
    let mut words = [counter_low, counter_high, 0, 0];
    for _ in 0..ROUNDS {
        let [first_low, first_high] = low_and_high(u64::from(words[0]) * MULTIPLIERS[0]);
        let [second_low, second_high] = low_and_high(u64::from(words[2]) * MULTIPLIERS[1]);
        words = [
            second_high ^ words[1] ^ key[0],
            second_low,
            first_high ^ words[3] ^ key[1],
            first_low,
        ];
        key = [key[0].wrapping_add(KEY_INCREMENTS[0]), key[1].wrapping_add(KEY_INCREMENTS[1])];
    }
    (u64::from(words[1]) << 32 | u64::from(words[0])) as i64
}

#[inline]
fn low_and_high(bits: u64) -> [u32; 2] {
    [bits as u32, (bits >> 32) as u32]
}

#[test]
fn it_gives_the_published_answer_for_zeros() {
    assert_eq!(philox(0, 0) as u64, 0xE169_C58D_6627_E8D5);
}
