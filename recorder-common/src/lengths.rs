//! The buckets of a histogram of the lengths of waits or calls. There are ten to a decade, so that
//! the round numbers which people choose for thresholds fall on bucket bounds.

/// The buckets from 100 ns to 1,000 s, plus one for shorter and one for longer times.
pub const BUCKETS: usize = 10 * DECADES + 2;
const DECADES: usize = 10;
const STEPS: [u64; 10] = [100, 125, 160, 200, 250, 315, 400, 500, 630, 800];

#[inline(always)]
pub fn bucket_of(ns: u64) -> usize {
    let (mut scale, mut first) = (1, 0);
    while ns >= 1000 * scale {
        (scale, first) = (10 * scale, first + 10);
        if first == 10 * DECADES {
            return BUCKETS - 1;
        }
    }
    first + STEPS.iter().take_while(|&&step| ns >= step * scale).count()
}

/// The shortest time in a bucket.
pub fn start_ns(bucket: usize) -> u64 {
    bucket.checked_sub(1).map_or(0, |step| STEPS[step % 10] * 10u64.pow(step as u32 / 10))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_bucket_starts_where_the_one_before_ends() {
        for bucket in 1..BUCKETS {
            let start = start_ns(bucket);
            assert_eq!([start - 1, start].map(bucket_of), [bucket - 1, bucket]);
        }
        assert_eq!([0, u64::MAX].map(bucket_of), [0, BUCKETS - 1]);
        assert_eq!(start_ns(bucket_of(5_000_000)), 5_000_000);
    }
}
