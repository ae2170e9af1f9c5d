//! The counter-based generator behind every random op.

/// The first 64 bits of Philox 4x32-10 (Salmon et al., 2011) for a counter whose upper half is zero.
#[inline]
pub fn philox(key: i64, counter: i64) -> i64 {
    let halves = |x: u64| [x as u32, (x >> 32) as u32];
    let (mut key, [low, high]) = (halves(key as u64), halves(counter as u64));
    let mut words = [low, high, 0, 0];
    for _ in 0..10 {
        let first = halves(u64::from(words[0]) * 0xD251_1F53);
        let second = halves(u64::from(words[2]) * 0xCD9E_8D57);
        words = [second[1] ^ words[1] ^ key[0], second[0], first[1] ^ words[3] ^ key[1], first[0]];
        key = [key[0].wrapping_add(0x9E37_79B9), key[1].wrapping_add(0xBB67_AE85)];
    }
    (u64::from(words[1]) << 32 | u64::from(words[0])) as i64
}

#[test]
fn it_gives_the_published_answer_for_zeros() {
    assert_eq!(philox(0, 0) as u64, 0xE169_C58D_6627_E8D5);
}
