use super::*;
use crate::quant::{Fp8, Int4, Method, Strategy};

fn every_bf16() -> impl Iterator<Item = bf16> {
    (0..=u16::MAX).map(bf16::from_bits)
}

/// A small float's magnitudes by code, from the format's definition.
fn magnitudes(codes: u8, fraction_bits: i32, bias: i32) -> Vec<f64> {
    let value = |code: u8| {
        let (exponent, fraction) = (i32::from(code >> fraction_bits), code & ((1 << fraction_bits) - 1));
        let significand = f64::from(fraction) / 2f64.powi(fraction_bits) + f64::from(exponent.min(1));
        significand * 2f64.powi(exponent.max(1) - bias)
    };
    (0..codes).map(value).collect()
}

fn nearest(magnitudes: &[f64], value: f32) -> u8 {
    let magnitude = f64::from(value.abs()).min(magnitudes[magnitudes.len() - 1]);
    let above = magnitudes.partition_point(|known| *known < magnitude);
    let middle = (magnitudes[above] + magnitudes[above.max(1) - 1]) / 2.0;
    (above - usize::from(magnitude < middle || (magnitude == middle && above % 2 == 1))) as u8
}

#[test]
fn every_bf16_gets_its_nearest_e4m3_on_both_paths() {
    let table = magnitudes(127, 3, 7);
    let inputs: Vec<bf16> = every_bf16().collect();
    let (mut portable, mut wide) = (vec![0; inputs.len()], vec![0; inputs.len()]);
    e4m3::encode_scaled::<bf16, f32>(&inputs, 1.0, &mut portable);
    vectorized(
        #[inline(always)]
        || e4m3::encode_scaled::<bf16, f32>(&inputs, 1.0, &mut wide),
    );
    for ((input, portable), wide) in inputs.iter().zip(portable).zip(wide) {
        if input.is_nan() {
            assert!(!bf16::amax(&[bf16::ONE, *input]).is_finite());
        } else {
            let expected = nearest(&table, input.to_f32()) | u8::from(input.is_sign_negative()) << 7;
            assert_eq!((portable, wide), (expected, expected), "{input}");
        }
    }
    for (code, magnitude) in table.iter().enumerate() {
        assert_eq!(f64::from(e4m3::value(code as u8)), *magnitude);
        assert_eq!(e4m3::value(code as u8 | 0x80).to_bits(), (-*magnitude as f32).to_bits());
    }
}

#[test]
fn every_bf16_gets_its_nearest_e2m1() {
    let table = magnitudes(8, 1, 1);
    assert_eq!(table, [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]);
    for input in every_bf16().filter(|input| !input.is_nan()) {
        let expected = nearest(&table, input.to_f32()) | u8::from(input.is_sign_negative()) << 3;
        assert_eq!(e2m1::code(input.to_f32()), expected, "{input}");
    }
    for (code, magnitude) in table.iter().enumerate() {
        assert_eq!([e2m1::value(code as u8), -e2m1::value(code as u8 | 8)], [*magnitude as f32; 2]);
    }
}

#[test]
fn halves_widen_and_round_as_the_half_crate_does() {
    let mut random = fastrand::Rng::with_seed(1);
    for half in (0..=u16::MAX).map(f16::from_bits) {
        if !half.is_finite() {
            assert!(!half.widen().is_finite());
            continue;
        }
        assert_eq!(half.widen().to_bits(), half.to_f32().to_bits());
        for nudge in [0x1000, 0x8000, random.u32(..1 << 23)] {
            let value = f32::from_bits(half.to_f32().to_bits() + nudge);
            assert_eq!(<f16 as Float>::round(value).to_bits(), f16::from_f32(value).to_f32().to_bits());
            assert_eq!(<bf16 as Float>::round(value).to_bits(), bf16::from_f32(value).to_f32().to_bits());
        }
    }
}

#[test]
fn a_zero_group_has_zero_values_and_a_positive_scale() {
    for method in [Method::Rtn, Method::Minmax, Method::Mse] {
        for asymmetric in [false, true] {
            let (mut packed, mut grids) = ([0; 16], [Grid::default()]);
            let int4 = Int4 { group: Some(32), method, asymmetric };
            assert!(int4::encode(int4, &[f16::ZERO; 32], 32, &[1.0; 32], &mut packed, &mut grids));
            assert!(grids[0].scale > 0.0, "{int4:?}");
            assert!(packed.iter().all(|byte| grids[0].value(byte & 15) == 0.0 && byte >> 4 == byte & 15));
        }
    }
    for power_of_two in [false, true] {
        let fp8 = Fp8 { strategy: Strategy::Channel, power_of_two, scale_dtype: DType::F32 };
        let (mut codes, mut scales) = ([1; 32], [0.0]);
        assert!(e4m3::encode_blocks(fp8, &[f16::ZERO; 32], 32, [1, 32], &mut codes, &mut scales));
        assert!(codes == [0; 32] && scales[0] > 0.0);
    }
}
