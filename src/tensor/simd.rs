//! Runs loops with the widest vectors that the CPU has. The instruction sets are named here alone.
//!
//! A kernel is an `#[inline(always)]` closure, which is compiled once for each set. All give the same
//! bytes, as Rust never fuses or reorders float operations. `ZOO_SIMD=off` keeps to the baseline, which
//! is SSE2 on x86-64 and NEON on aarch64.

#![allow(unsafe_code)]

use std::sync::LazyLock;

use multiversion::multiversion;
use multiversion::target::target_cfg_f;

/// The widest vectors that may be used.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Limit {
    Baseline,
    #[cfg(test)]
    Avx2,
    Avx512,
}

static LIMIT: LazyLock<Limit> = LazyLock::new(|| match std::env::var_os("ZOO_SIMD") {
    Some(simd) if simd == "off" => Limit::Baseline,
    _ => Limit::Avx512,
});

#[cfg(test)]
thread_local! {
    static TESTED: std::cell::Cell<Option<Limit>> = const { std::cell::Cell::new(None) };
}

#[inline(always)]
fn limit() -> Limit {
    #[cfg(test)]
    if let Some(limit) = TESTED.get() {
        return limit;
    }
    *LIMIT
}

/// Runs a test under each instruction set that this CPU has. It holds for this thread alone.
#[cfg(test)]
pub fn on_each_target(mut test: impl FnMut()) {
    let limits = [Limit::Baseline, Limit::Avx2, Limit::Avx512];
    for limit in &limits[..if cfg!(target_arch = "x86_64") { 3 } else { 1 }] {
        println!("with vectors up to {limit:?}");
        TESTED.set(Some(*limit));
        test();
    }
    TESTED.set(None);
}

/// Runs an `#[inline(always)]` closure with AVX2, if this CPU has it.
#[inline(always)]
pub fn vectorized<R>(work: impl FnOnce() -> R) -> R {
    if limit() == Limit::Baseline { work() } else { up_to_avx2(work) }
}

/// The same with AVX-512 too, for loops that are long enough to fill its vectors.
#[inline(always)]
pub fn widely_vectorized<R>(work: impl FnOnce() -> R) -> R {
    with_target(
        #[inline(always)]
        |_| work(),
    )
}

/// As [`widely_vectorized`], for a kernel that needs an operation of [`Target`].
#[inline(always)]
pub fn with_target<R>(work: impl FnOnce(Target) -> R) -> R {
    let plain = Target { has_avx512: false };
    match limit() {
        Limit::Baseline => work(plain),
        #[cfg(test)]
        Limit::Avx2 => up_to_avx2(
            #[inline(always)]
            || work(plain),
        ),
        Limit::Avx512 => up_to_avx512(work),
    }
}

#[multiversion(targets("x86_64+avx2+fma"))]
fn up_to_avx2<R, F: FnOnce() -> R>(work: F) -> R {
    work()
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl+avx512dq+avx512vpopcntdq", "x86_64+avx2+fma"))]
fn up_to_avx512<R, F: FnOnce(Target) -> R>(work: F) -> R {
    work(Target { has_avx512: target_cfg_f!(target_feature = "avx512dq") })
}

/// What a kernel is being compiled for. It offers the instructions that the compiler does not find by itself.
#[derive(Clone, Copy)]
pub struct Target {
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    has_avx512: bool,
}

impl Target {
    /// Each value less the nearest integer, ties to even, for magnitudes below 2²². A zero may have either sign.
    #[inline(always)]
    pub fn remainders(self, mut values: [f32; 32]) -> [f32; 32] {
        #[cfg(target_arch = "x86_64")]
        if self.has_avx512 {
            use std::arch::x86_64::{__m512, _MM_FROUND_NO_EXC, _mm512_reduce_ps};

            // SAFETY: only the AVX-512 form of `up_to_avx512` sets the flag, and it runs only where the CPU
            // has AVX-512DQ. Two vectors and 32 floats have one size, and any bits are valid in both.
            return unsafe {
                let [first, second] = std::mem::transmute::<[f32; 32], [__m512; 2]>(values);
                std::mem::transmute::<[__m512; 2], [f32; 32]>([
                    _mm512_reduce_ps::<_MM_FROUND_NO_EXC>(first),
                    _mm512_reduce_ps::<_MM_FROUND_NO_EXC>(second),
                ])
            };
        }
        // NEON rounds in one instruction. SSE2 has none for it, and adding this drops the fraction.
        const ROUNDER: f32 = 12_582_912.0;
        for value in &mut values {
            *value -= if cfg!(target_arch = "aarch64") {
                value.round_ties_even()
            } else {
                *value + ROUNDER - ROUNDER
            };
        }
        values
    }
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
