//! Every operation against the CPU device, in both precisions, at sizes that fit no tile.

use super::*;
use crate::device::{Groups, Score, StateSizes};

#[test]
fn norms_of_every_width() {
    let devices = devices();
    for (size, biased) in [4, 13, 128, 300, 2500].into_iter().flat_map(|size| [(size, false), (size, true)]) {
        agree(&devices, &format!("{size} {biased}"), |device| {
            device.norm(&matrix(device, 1, 5, 3 * size)?, &norm(2, size, biased))
        });
    }
}

#[test]
fn sums_gates_and_activations() {
    use Activation::*;
    let devices = devices();
    for (activation, columns) in
        [(Sigmoid, 24), (Silu, 21), (Silu, 64), (Gelu, 8), (GeluTanh, 3), (QuickGelu, 40)]
    {
        for gates in [1, columns] {
            agree(&devices, &format!("gate {activation:?}"), |device| {
                let mut x = matrix(device, 1, 37, columns)?;
                device.gate(&mut x, &matrix(device, 2, 37, gates)?, activation)?;
                device.add(&mut x, &matrix(device, 3, 37, columns)?).map(|()| x)
            });
        }
        for (limit, offset) in [(f32::INFINITY, 0.0), (0.5, 1.0)] {
            agree(&devices, &format!("glu {activation:?}"), |device| {
                device.glu(&matrix(device, 1, 37, 2 * columns)?, Glu { activation, limit, offset })
            });
        }
    }
}

#[test]
fn picks_and_mixes() {
    let (devices, picks) = (devices(), [20, 3, 3, 0, 17, 24, 11, 12, 13, 1, 19, 5]);
    for columns in [13, 16] {
        let x = |device: &dyn Device| matrix(device, 1, 25, columns);
        agree(&devices, "columns", |device| {
            device.pick_columns(&x(device)?, Some(&matrix(device, 2, 25, 12)?), &picks)
        });
        agree(&devices, "rows", |device| device.pick_rows(&x(device)?, &picks));
        agree(&devices, "mix", |device| device.mix_rows(&x(device)?, &picks, &values(3, 12), 3));
    }
}

#[test]
fn routers_choose_the_same_experts_ties_included() {
    let grouped = |count, kept, best| Some(Groups { count, kept, best });
    let routers = [
        (5, Score::Softmax, None, 5, false),
        (128, Score::Softmax, None, 40, false),
        (40, Score::Softmax, grouped(8, 3, 1), 6, false),
        (70, Score::SqrtSoftplus, None, 7, true),
        (210, Score::Sigmoid, grouped(6, 2, 2), 8, true),
    ];
    for cuda in devices() {
        for (experts, score, groups, top_k, biased) in routers {
            let bias = biased.then(|| tensor(1, &[experts]));
            let router = Router { experts, score, bias, groups, top_k, normalise: top_k > 6, scale: 2.5 };
            let choose =
                |device: &dyn Device| device.choose_experts(&matrix(device, 2, 33, experts)?, &router);
            let (found, expected) = (choose(&cuda).unwrap(), choose(&Cpu).unwrap());
            assert_eq!(found.0, expected.0, "{experts} experts");
            assert_close(&format!("{experts} experts"), &cuda, &found.1, &expected.1);
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct Shape {
    /// Of queries and of keys.
    heads: [usize; 2],
    /// Of a key and of a value.
    sizes: [usize; 2],
    /// The start of the rotated part, and its pairs.
    turned: [usize; 2],
    interleaved: bool,
    normed: bool,
    length: usize,
}

const PLAIN: Shape =
    Shape { heads: [6, 2], sizes: [32, 32], turned: [0, 16], interleaved: false, normed: true, length: 21 };

impl Shape {
    /// Two sequences, with the heads in Megatron's order: each group's queries, key and value.
    fn pack(self, device: &dyn Device) -> Result<Heads> {
        let Self {
            heads: [queries, keys],
            sizes: [key_size, value_size],
            turned: [start, pairs],
            length,
            ..
        } = self;
        let group = queries / keys;
        let width = (group + 1) * key_size + value_size;
        let at = |key: usize, place: usize| (key * width + place * key_size) as u32;
        let layout = HeadLayout {
            queries: (0..queries).map(|head| at(head / group, head % group)).collect(),
            keys: (0..keys).map(|key| at(key, group)).collect(),
            values: (0..keys).filter(|_| value_size > 0).map(|key| at(key, group + 1)).collect(),
            key_size,
            value_size,
            norms: self.normed.then(|| [norm(1, key_size, false), norm(2, key_size, false)]),
        };
        let rope = Rope { table: tensor(3, &[length, pairs, 2]), start, interleaved: self.interleaved };
        // A form's first use is checked and gives the plain kernels' result. This gives the second's.
        let x = matrix(device, 4, 2 * length, keys * width)?;
        device.pack_heads(&x, &layout, &rope, length)?;
        device.pack_heads(&x, &layout, &rope, length)
    }

    fn attend(self, device: &dyn Device, window: Option<usize>, sinks: Option<&Tensor>) -> Result<Matrix> {
        let scale = 3.0 / (self.sizes[0] as f32).sqrt();
        device.attend(&self.pack(device)?, &Attention { window, sinks, ..Attention::scaled(scale) })
    }
}

#[test]
fn attention_on_heads_of_every_form() {
    let devices = devices();
    let fused = [
        PLAIN,
        Shape { heads: [2, 1], sizes: [128, 128], turned: [0, 64], ..PLAIN },
        Shape {
            heads: [2, 2],
            sizes: [192, 128],
            turned: [128, 32],
            interleaved: true,
            normed: false,
            ..PLAIN
        },
        Shape { heads: [1, 1], sizes: [256, 256], turned: [0, 32], length: 67, ..PLAIN },
        Shape { heads: [10, 5], sizes: [24, 40], turned: [8, 8], length: 1, ..PLAIN },
        Shape { turned: [0, 0], normed: false, ..PLAIN },
    ];
    let plain = [
        Shape { sizes: [12, 10], turned: [2, 3], ..PLAIN },
        Shape { turned: [4, 5], interleaved: true, ..PLAIN },
        Shape { heads: [2, 1], sizes: [288, 16], ..PLAIN },
    ];
    for shape in fused.iter().chain(&plain) {
        agree(&devices, &format!("{shape:?}"), |device| shape.attend(device, None, None));
    }
    devices.iter().for_each(|cuda| assert_eq!(cuda.fusion.borrow().proven.len(), fused.len()));
}

#[test]
fn attention_across_tiles_and_bands_with_windows_and_sinks() {
    let (devices, sinks) = (devices(), tensor(5, &[2]));
    let shape = Shape { heads: [2, 1], length: 291, ..PLAIN };
    devices.iter().for_each(|cuda| cuda.weights.borrow_mut().budget = 500_000);
    for (window, sinks) in
        [(None, None), (Some(5), None), (Some(150), Some(&sinks)), (Some(1000), Some(&sinks))]
    {
        agree(&devices, &format!("{window:?} {sinks:?}"), |device| shape.attend(device, window, sinks));
    }
}

#[test]
fn attention_with_a_cap_on_its_scores() {
    let (devices, sinks) = (devices(), tensor(5, &[2]));
    for (sizes, window, sinks) in
        [([32, 32], None, None), ([128, 128], Some(70), Some(&sinks)), ([288, 16], None, None)]
    {
        let shape = Shape { heads: [2, 1], sizes, turned: [0, 8], length: 150, ..PLAIN };
        let attention = Attention { cap: Some(1.5), window, sinks, ..Attention::scaled(0.5) };
        agree(&devices, &format!("{shape:?}"), |device| device.attend(&shape.pack(device)?, &attention));
    }
}

#[test]
fn attention_within_given_ranges_of_keys() {
    let (devices, length) = (devices(), 421);
    devices.iter().for_each(|cuda| cuda.weights.borrow_mut().budget = 500_000);
    type KeysOf = fn(usize) -> Range<usize>;
    let kinds: [(&str, KeysOf); 4] = [
        ("all", |_| 0..421),
        ("windows", |query| query / 37 * 37..(query / 37 * 37 + 37).min(421)),
        ("text, then an image", |query| 0..if query < 70 { query + 1 } else { 421 }),
        ("some see nothing", |query| if query < 290 { 0..query % 3 * 50 } else { 0..0 }),
    ];
    for (sizes, (kind, range)) in
        [[128, 128], [256, 256], [24, 24]].into_iter().flat_map(|sizes| kinds.map(|kind| (sizes, kind)))
    {
        let shape = Shape { heads: [2, 1], sizes, turned: [0, 8], length, ..PLAIN };
        let ranges: Vec<_> = (0..length).map(range).collect();
        let attention = Attention { ranges: Some(&ranges), ..Attention::scaled(0.3) };
        agree(&devices, &format!("{kind} {sizes:?}"), |device| {
            device.attend(&shape.pack(device)?, &attention)
        });
    }
}

#[test]
fn modulation_and_plain_activations() {
    let (devices, entries) = (devices(), [1, 0, 0, 1, 1]);
    for width in [13, 64, 4096] {
        agree(&devices, &format!("modulation of {width}"), |device| {
            let (table, mut x) = (matrix(device, 1, 2, 3 * width)?, matrix(device, 2, 5, width)?);
            let from = |first| Modulation { table: &table, first, entries: &entries };
            let change = device.modulated_norm(&x, from(width), 0.01)?;
            device.add_gated(&mut x, &change, from(2 * width))?;
            Ok(x)
        });
    }
    for activation in [Activation::Silu, Activation::Gelu, Activation::GeluTanh, Activation::QuickGelu] {
        agree(&devices, &format!("{activation:?}"), |device| {
            device.activate(&matrix(device, 1, 5, 13)?, activation)
        });
    }
}

#[test]
fn a_fused_kernel_that_is_one_rounding_off_is_dropped_for_good() {
    for cuda in devices() {
        let altered = KernelFile::HEADS
            .altered("as_stored(values[i] * factor * scales[i])", "factor * scales[i] * values[i]");
        cuda.fusion.borrow_mut().source = Some(altered);
        let found = read(&cuda, PLAIN.attend(&cuda, None, None));
        assert_close("after the drop", &cuda, &found, &read(&Cpu, PLAIN.attend(&Cpu, None, None)));
        let notes = cuda.take_notes();
        assert!(notes.len() == 1 && notes[0].contains("bit for bit"), "{notes:?}");
        assert!(cuda.fusion.borrow().source.is_none());
    }
}

#[test]
fn the_indexer_selects_keys_and_attention_sees_no_others() {
    let devices = devices();
    devices.iter().for_each(|cuda| cuda.weights.borrow_mut().budget = 1);
    // Two heads make many scores zero, so ties decide. With no norm or turn, bf16 changes no score.
    let indexer = Shape { heads: [2, 1], sizes: [16, 0], turned: [0, 0], normed: false, ..PLAIN };
    let select =
        |device: &dyn Device| device.select_keys(&indexer.pack(device)?, &matrix(device, 6, 42, 2)?, 7);
    agree(&devices, "selection", select);
    agree(&devices, "attention", |device| {
        let attention = Attention { selected: Some(&select(device)?), ..Attention::scaled(0.5) };
        device.attend(&PLAIN.pack(device)?, &attention)
    });
}

#[test]
fn convolution_and_the_delta_rule() {
    let (devices, length) = (devices(), 37);
    agree(&devices, "convolution", |device| {
        device.convolve(&matrix(device, 1, 2 * length, 19)?, &tensor(2, &[19, 4]), length)
    });
    for (key_size, value_size) in [(12, 21), (128, 32)] {
        let (a_log, dt_bias) = (tensor(3, &[4]), tensor_of(&[4], &[-4.0, -2.0, 0.0, 25.0]));
        let rule = DeltaRule { key_heads: 2, value_heads: 4, key_size, value_size, a_log, dt_bias };
        agree(&devices, &format!("keys of {key_size}"), |device| {
            let qkv = matrix(device, 5, 2 * length, 4 * (key_size + value_size))?;
            device.delta_rule(&qkv, &matrix(device, 6, 2 * length, 8)?, &rule, length)
        });
    }
}

#[test]
fn state_spaces_and_squared_relu() {
    let (devices, length) = (devices(), 45);
    agree(&devices, "squared ReLU", |device| device.squared_relu(&matrix(device, 1, 7, 19)?));
    for (head_size, state_size, biased, normed) in
        [(21, 10, false, true), (64, 128, true, true), (8, 8, true, false)]
    {
        let sizes = StateSizes { heads: 6, head_size, groups: 2, state_size };
        let space = StateSpace {
            sizes,
            taps: tensor(2, &[sizes.convolved(), 4]),
            taps_bias: biased.then(|| tensor(3, &[sizes.convolved()])),
            a_log: tensor(4, &[6]),
            dt_bias: tensor_of(&[6], &[-9.0, -4.0, -2.0, 0.0, 1.0, 25.0]),
            least_step: 0.01,
            skip: tensor(5, &[6]),
            norm_scale: normed.then(|| tensor(6, &[sizes.inner()])),
            norm_before_gate: !biased,
            epsilon: 1e-2,
        };
        agree(&devices, &format!("a state of {state_size}"), |device| {
            device.state_space(&matrix(device, 7, 2 * length, sizes.inputs())?, &space, length)
        });
    }
}

#[test]
fn residual_streams() {
    let devices = devices();
    for (count, size, iterations) in [(4, 1032, 20), (3, 13, 1), (2, 8, 0)] {
        let streams = |device: &dyn Device| matrix(device, 1, 9, count * size);
        for (parts, logits) in [(1, count), (3, count * (2 + count))] {
            let (scales, bias) = (tensor(2, &[parts]), tensor(3, &[logits]));
            let weights = StreamWeights {
                count,
                scales,
                bias,
                under_root: 0.1,
                beside_root: 0.2,
                epsilon: 0.03,
                iterations,
            };
            agree(&devices, "weights", |device| {
                device.stream_weights(&streams(device)?, &matrix(device, 4, 9, logits)?, &weights)
            });
        }
        agree(&devices, "read", |device| {
            device.read_streams(&streams(device)?, &matrix(device, 5, 9, count)?)
        });
        for mixes in [false, true] {
            agree(&devices, "write", |device| {
                let (mut x, mixing) = (streams(device)?, matrix(device, 6, 9, count * count)?);
                let (change, gains) = (matrix(device, 7, 9, size)?, matrix(device, 8, 9, count)?);
                device.write_streams(&mut x, &change, &gains, mixes.then_some(&mixing)).map(|()| x)
            });
        }
    }
}

#[test]
fn the_delta_rule_with_a_decay_for_each_channel() {
    let (devices, heads, length) = (devices(), 3, 37);
    for (size, floor) in [(12, None), (128, Some(-0.5))] {
        let (a_log, dt_bias) = (tensor(3, &[heads]), tensor(4, &[heads * size]));
        let rule = ChannelDeltaRule { heads, size, a_log, dt_bias, floor };
        agree(&devices, &format!("keys of {size}"), |device| {
            let rows = |seed, columns| matrix(device, seed, 2 * length, columns);
            let (qkv, alpha, beta) = (rows(5, 3 * heads * size)?, rows(6, heads * size)?, rows(7, heads)?);
            device.channel_delta_rule(&qkv, &alpha, &beta, &rule, length)
        });
    }
}

#[test]
fn compressed_attention_over_several_bands() {
    let (devices, heads, size, length) = (devices(), 3, 20, 301);
    let (rows, sinks) = (2 * length, tensor(1, &[heads]));
    agree(&devices, "rotation", |device| {
        let (mut x, table) = (matrix(device, 2, rows, heads * size)?, tensor(3, &[length, 4, 2]));
        device.rotate(&mut x, size, &Rope { table, start: 12, interleaved: true }).map(|()| x)
    });
    for (ratio, overlaps, window) in [(4, true, 9), (140, false, 200)] {
        let width = size * (1 + usize::from(overlaps));
        let pooling = RunPooling { ratio, size, overlaps, bias: tensor(4, &[ratio, width]) };
        agree(&devices, "pooling", |device| {
            device.pool_runs(&matrix(device, 5, rows, 2 * width)?, &pooling, length)
        });

        let pooled = |device: &dyn Device| matrix(device, 6, 2 * (length / ratio), size);
        let queries = |device: &dyn Device| matrix(device, 7, rows, heads * size);
        let select = |device: &dyn Device| {
            let entries = Entries { keys: &pooled(device)?, ratio, selected: None };
            // Positive weights, so that the best entries do not tie at 0.
            let weights =
                device.upload(&Vec::from_iter(values(8, rows * heads).iter().map(|it| it.abs())), heads)?;
            device.select_entries(&queries(device)?, &weights, entries, 5, length)
        };
        agree(&devices, "selection", select);
        for (has_entries, selects) in [(false, false), (true, false), (true, true)] {
            agree(&devices, "attention", |device| {
                let (keys, selected) = (pooled(device)?, select(device)?);
                let entries = has_entries.then_some(Entries {
                    keys: &keys,
                    ratio,
                    selected: selects.then_some(&selected),
                });
                let attention = WindowAttention { scale: 0.5, window, sinks: &sinks, entries };
                device.attend_window(&queries(device)?, &matrix(device, 9, rows, size)?, &attention, length)
            });
        }
    }
}

#[test]
fn gram_matrices_are_added_in_slabs() {
    let gram = |device: &dyn Device| {
        let mut sum = vec![0.5; 21 * 21];
        device.add_gram(&matrix(device, 2, 40, 21).unwrap(), 3..34, &mut sum).unwrap();
        sum
    };
    for cuda in devices() {
        cuda.weights.borrow_mut().budget = 1;
        assert_close("gram", &cuda, &gram(&cuda), &gram(&Cpu));
    }
}

#[test]
fn fp8_codes_of_all_bfloat16_values_are_the_nearest() {
    let Some(quantizer) = available(Quantizer::open()) else { return };
    let (weights, mut codes): (Vec<u16>, _) = ((0..=u16::MAX).collect(), vec![0; 1 << 16]);
    let scale = Fp8Scale::Given { divisor: 1.0, rounded: false };
    let finite =
        quantizer.fp8(DType::BF16, bytemuck::cast_slice(&weights), 4096, [1, 1], scale, &mut codes, &mut []);
    assert!(!finite.unwrap());
    let size = |code: u8| match f64::from(code % 8) {
        fraction if code < 8 => fraction / 512.0,
        fraction => (8.0 + fraction) * 2f64.powi(i32::from(code / 8) - 10),
    };
    for (bits, code) in weights.into_iter().zip(codes).filter(|(bits, _)| bf16::from_bits(*bits).is_finite())
    {
        let wanted = bf16::from_bits(bits).to_f64().abs().min(448.0);
        let nearest = (0..127).min_by_key(|&code| ((size(code) - wanted).abs().to_bits(), code % 2));
        assert_eq!(Some(code ^ ((bits >> 8) as u8 & 0x80)), nearest, "{bits:#06x}");
    }
}
