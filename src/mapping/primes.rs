//! Prime numbers, which size the heads of hashed tables.

/// These bound the work of [`primes`] to about a second.
const LARGEST_START: usize = u32::MAX as usize;
const MOST: usize = 4096;

/// The first `count` primes that are at least `start`.
pub fn primes(start: usize, count: usize) -> Result<Vec<usize>, String> {
    if start > LARGEST_START || count > MOST {
        return Err(format!("{count} primes from {start} on pass the limit of {MOST} from {LARGEST_START}"));
    }
    let is_prime = |number: &usize| (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor));
    Ok((start.max(2)..).filter(is_prime).take(count).collect())
}
