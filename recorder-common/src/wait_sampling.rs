//! Samples the short waits of a busy CPU, so that each stack's total time stays unbiased.
//!
//! While waits come slowly, all are kept. Once they come too fast, a threshold rises until the rate
//! holds. A wait of at least the threshold is still kept as it is. The time of shorter ones is laid
//! end to end and cut into cells as long as the threshold. Each cell has one random point, and the
//! wait that covers the point is kept, with the whole cell as its weight.
//!
//! Like waits go into the same line of cells, called a stratum. So their total is off by less than
//! one cell, where independent draws would be off by the square root of the number of cells. Two
//! strata that share a line lose that bound, so the table of lines is set-associative.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::names::mix;

/// A wait of this length is always kept.
pub const LONG_WAIT_NS: u64 = 10_000_000;

const SETS: usize = 64;
const WAYS: usize = 4;
/// [`Sampler::debt`] counts in this fraction of a wait.
const ONE_WAIT: u64 = 1 << 20;
/// The threshold starts at 2 to this power of nanoseconds, and doubles at most [`DOUBLINGS`] times,
/// once for each [`WAITS_PER_DOUBLING`] beyond the burst.
const FIRST_POWER: u64 = 10;
const DOUBLINGS: u64 = 14;
const WAITS_PER_DOUBLING: u64 = 32;

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Limits {
    /// The mean time between two short waits that one CPU keeps. 0 if all are kept.
    pub gap_ns: u64,
    /// How many short waits one CPU may keep at once, after a quiet time.
    pub burst: u64,
    /// At most [`LONG_WAIT_NS`]. A wait of this length is always kept.
    pub long_ns: u64,
}

#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
struct Cell {
    length: u32,
    point: u32,
    /// How much of the cell earlier waits have covered.
    covered: u32,
    /// The stratum that last used this line, or 0.
    owner: u32,
}

/// The state on one CPU.
#[derive(FromBytes)]
#[repr(C)]
pub struct Sampler {
    /// How many more waits were due to be kept than the rate allows. It counts chances and not
    /// outcomes, so the threshold does not depend on the random points.
    debt: u64,
    last_time: u64,
    /// The waits that were not kept, and their time.
    pub sampled_out: u64,
    pub sampled_out_ns: u64,
    /// The weight that kept waits were given beyond their own length.
    pub added_ns: u64,
    padding: [u64; 3],
    cells: [[Cell; WAYS]; SETS],
}

/// Which waits are alike: those that have nearly the same length, and the same `place`, which is a
/// hash of where their thread waited.
#[inline(always)]
pub fn stratum(place: u64, length_bucket: u64) -> u32 {
    (mix(place, length_bucket / 5) >> 40) as u32
}

impl Sampler {
    /// Returns the weight of a wait that ends at `time`, which is 0 if it is not kept.
    #[inline(always)]
    pub fn weigh(
        &mut self,
        limits: &Limits,
        [time, length]: [u64; 2],
        stratum: impl FnOnce() -> u32,
        random: impl Fn() -> u32,
    ) -> u64 {
        if limits.gap_ns == 0 || length >= limits.long_ns {
            return length;
        }
        let threshold = self.threshold(limits, time);
        if length >= threshold {
            self.debt += ONE_WAIT;
            return length;
        }
        self.debt += length * ONE_WAIT / threshold;
        let weight = self.cell_of(stratum(), &random).add(length as u32, threshold as u32, &random);
        if weight == 0 {
            self.sampled_out += 1;
            self.sampled_out_ns += length;
        } else {
            self.added_ns += weight - length;
        }
        weight
    }

    /// Finds the stratum's line. If its set is full, it takes over a random line where that stands,
    /// so that the sum over all strata stays within its bound, and busy strata soon settle apart.
    #[inline(always)]
    fn cell_of(&mut self, stratum: u32, random: impl Fn() -> u32) -> &mut Cell {
        let set = &mut self.cells[stratum as usize % SETS];
        let way = set.iter().position(|cell| cell.owner == stratum || cell.owner == 0);
        let cell = &mut set[way.unwrap_or_else(|| random() as usize) % WAYS];
        cell.owner = stratum;
        cell
    }

    /// Pays off the debt for the time since the last wait, and returns the threshold for it.
    #[inline(always)]
    fn threshold(&mut self, limits: &Limits, time: u64) -> u64 {
        let max_debt = (limits.burst + (DOUBLINGS + 1) * WAITS_PER_DOUBLING) * ONE_WAIT;
        let elapsed = time.saturating_sub(self.last_time).min(1 << 40);
        self.last_time = time;
        self.debt = self.debt.min(max_debt).saturating_sub(elapsed * ONE_WAIT / limits.gap_ns);
        match (self.debt / ONE_WAIT).checked_sub(limits.burst) {
            None => 0,
            Some(excess) => (1 << (FIRST_POWER + excess / WAITS_PER_DOUBLING)).min(limits.long_ns),
        }
    }
}

impl Cell {
    /// Lays a wait after the earlier ones. Returns the total length of the cells whose points it
    /// covers. `length` is below `threshold`, which is the length of any new cell.
    #[inline(always)]
    fn add(&mut self, length: u32, threshold: u32, random: impl Fn() -> u32) -> u64 {
        let owner = self.owner;
        let new = || {
            let point = ((u64::from(random()) * u64::from(threshold)) >> 32) as u32;
            Self { length: threshold, point, covered: 0, owner }
        };
        // A weight must not be less than its wait. Leaving a cell unfinished adds no bias.
        if length >= self.length {
            *self = new();
        }
        let end = self.covered + length;
        let mut weight = self.cover(end);
        if let Some(rest) = end.checked_sub(self.length) {
            *self = new();
            weight += self.cover(rest);
        }
        weight
    }

    #[inline(always)]
    fn cover(&mut self, end: u32) -> u64 {
        let has_point = (self.covered..end).contains(&self.point);
        self.covered = end;
        if has_point { self.length.into() } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;
    use crate::lengths::bucket_of;

    const MILLISECOND: u64 = 1_000_000;
    const BURST: u64 = 2000;
    const LIMITS: Limits = Limits { gap_ns: MILLISECOND, burst: BURST, long_ns: LONG_WAIT_NS };

    /// Offers `rounds` waits of each of `lengths` in turn, one every `gap_ns`. Returns for each
    /// length how many were kept, and their weight. The seed also decides where they waited.
    fn offer<const N: usize>(
        seed: u64,
        lengths: [u64; N],
        rounds: u64,
        gap_ns: u64,
    ) -> (Sampler, [[u64; 2]; N]) {
        let (mut sampler, mut kept) = (Sampler::new_zeroed(), [[0; 2]; N]);
        let state = core::cell::Cell::new(seed);
        let random = || (mix(state.replace(mix(state.get(), 1)), 2) >> 16) as u32;
        for index in 0..rounds * N as u64 {
            let which = index as usize % N;
            let stratum = || stratum(mix(seed, which as u64), bucket_of(lengths[which]) as u64);
            let weight = sampler.weigh(&LIMITS, [index * gap_ns, lengths[which]], stratum, random);
            kept[which][0] += u64::from(weight > 0);
            kept[which][1] += weight;
        }
        (sampler, kept)
    }

    #[test]
    fn slow_waits_and_a_burst_are_exact() {
        assert_eq!(offer(1, [5000], 50_000, MILLISECOND).1, [[50_000, 250_000_000]]);
        assert_eq!(offer(1, [5000], BURST, 0).1, [[BURST, 5000 * BURST]]);
    }

    #[test]
    fn fast_waits_keep_their_time_and_the_rate() {
        const ROUNDS: u64 = 100_000;
        let lengths = [10_000, 100_000, 1_000_000];
        for seed in 0..5 {
            let (sampler, kept) = offer(seed, lengths, ROUNDS, 100_000);
            for (length, [_, weight]) in lengths.into_iter().zip(kept) {
                assert!(weight.abs_diff(length * ROUNDS) < length * ROUNDS / 100, "{kept:?}");
            }
            let [count, weight] =
                [0, 1].map(|figure| kept.iter().map(|it| it[figure]).sum::<u64>());
            assert!((30_000..31_000 + BURST).contains(&count), "{count}");
            assert_eq!(count + sampler.sampled_out, 3 * ROUNDS);
            assert_eq!(weight + sampler.sampled_out_ns - sampler.added_ns, 1_110_000 * ROUNDS);
        }
    }

    #[test]
    fn strata_whose_hashes_collide_are_each_off_by_less_than_a_cell() {
        const ROUNDS: u64 = 5000;
        let lengths = [10_000, 100_000, 1_000_000];
        for seed in 0..500 {
            for (length, [_, weight]) in
                lengths.into_iter().zip(offer(seed, lengths, ROUNDS, 300_000).1)
            {
                assert!(
                    weight.abs_diff(length * ROUNDS) < 4 * MILLISECOND,
                    "{seed}: {weight} for {length}"
                );
            }
        }
    }

    #[test]
    fn long_waits_are_kept_however_fast_they_come() {
        let (_, [short, long]) = offer(1, [LONG_WAIT_NS / 2, LONG_WAIT_NS], 10_000, 1);
        assert!(short[0] < 8000);
        assert_eq!(long, [10_000, 10_000 * LONG_WAIT_NS]);
    }

    #[test]
    fn a_wait_that_fills_little_of_a_cell_has_its_length_as_its_mean_weight() {
        let mean = (0..1u32 << 16).map(|draw| Cell::new_zeroed().add(1000, 8192, || draw << 16));
        assert_eq!(mean.sum::<u64>() >> 16, 1000);
    }
}
