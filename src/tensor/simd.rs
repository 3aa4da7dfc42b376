//! Runs loops with the widest vectors that the CPU has. `ZOO_SIMD=off` forbids that, and changes no result.

use std::sync::LazyLock;

use multiversion::multiversion;

static PORTABLE: LazyLock<bool> =
    LazyLock::new(|| std::env::var_os("ZOO_SIMD").is_some_and(|simd| simd == "off"));

/// Runs an `#[inline(always)]` closure with AVX2, if this CPU has it.
#[inline(always)]
pub fn vectorized<R>(work: impl FnOnce() -> R) -> R {
    if *PORTABLE { work() } else { up_to_avx2(work) }
}

/// The same with AVX-512 too, for loops over whole rows. Those over short groups would not fill its vectors.
#[inline(always)]
pub fn widely_vectorized<R>(work: impl FnOnce() -> R) -> R {
    if *PORTABLE { work() } else { up_to_avx512(work) }
}

#[multiversion(targets("x86_64+avx2"))]
fn up_to_avx2<R, F: FnOnce() -> R>(work: F) -> R {
    work()
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl", "x86_64+avx2"))]
fn up_to_avx512<R, F: FnOnce() -> R>(work: F) -> R {
    work()
}

/// The sum of a `term` of each two values, in an order that is the same on every CPU.
#[inline(always)]
pub fn sum_over(a: &[f32], b: &[f32], term: impl Fn(f32, f32) -> f32) -> f64 {
    const LANES: usize = 32;
    let ((ours, our_rest), (theirs, their_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    vectorized(
        #[inline(always)]
        || {
            let mut lanes = [0.0; LANES];
            for (a, b) in ours.iter().zip(theirs) {
                for lane in 0..LANES {
                    lanes[lane] += term(a[lane], b[lane]);
                }
            }
            let rest = our_rest.iter().zip(their_rest).map(|(a, b)| term(*a, *b));
            lanes.into_iter().chain(rest).map(f64::from).sum()
        },
    )
}
