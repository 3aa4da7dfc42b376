//! The language, from text to rearranged values. Expected orders are written out in full.

use super::*;
use crate::checkpoint::Tensors;
use crate::config::Config;
use crate::error::Result;
use crate::tensor::{DType, Tensor};

fn family(text: &str) -> Result<Family> {
    let mut library = Library::default();
    library.add("test", "test.zoo", &format!("zoo 1\nfamily test for megatron\n{text}"))?;
    library.load("test")
}

fn expanded(text: &str) -> Result<Layout> {
    let config = Config::parse(br#"{"model_type": "test", "two": 2.0, "kinds": ["a", "b"]}"#)?;
    family(text)?.expand(&config, &Setting::default())
}

fn counting(first: usize, shape: &[usize]) -> Tensor {
    let values: Vec<f32> = (first..first + shape.iter().product::<usize>()).map(|x| x as f32).collect();
    Tensor::from_bytes(DType::F32, shape.to_vec(), bytemuck::cast_slice(&values).to_vec()).unwrap()
}

/// Checks the one sharded tensor that a model gives, and that it leads back to the input.
fn assert_maps(text: &str, hf: &[(&str, Tensor)], shape: &[usize], values: &[i32]) {
    let layout = expanded(text).unwrap();
    let hf: Tensors = hf.iter().map(|(name, tensor)| (name.to_string(), tensor.clone())).collect();
    layout.check(Side::Hf, &hf).unwrap();
    let sharded = layout.to_sharded(&hf).unwrap();
    assert_eq!(sharded["x"].shape(), shape);
    assert_eq!(sharded["x"].to_f32().unwrap(), values.iter().map(|&x| x as f32).collect::<Vec<_>>());
    let back = layout.to_hf(&sharded, &hf).unwrap();
    assert!(back.keys().eq(hf.keys()));
    assert!(back.iter().all(|(name, tensor)| tensor.same_bytes(&hf[name]).unwrap()));
}

#[test]
fn groups_interleave_their_parts() {
    let text = "let G = config.two\nblock model { param q: q [G*2], k: k [G] <=> x [G*(q:2 + k:1)] }";
    assert_maps(text, &[("q", counting(0, &[4])), ("k", counting(10, &[2]))], &[6], &[0, 1, 10, 2, 3, 11]);
}

#[test]
fn axes_transpose_and_halves_swap() {
    let text = "block model { param w [2, 3] <=> x [3, 2] }";
    assert_maps(text, &[("w", counting(0, &[2, 3]))], &[3, 2], &[0, 3, 1, 4, 2, 5]);
    let text = "block model { param w [2, a:2 + b:2] <=> x [2, b:2 + a:2] }";
    assert_maps(text, &[("w", counting(0, &[2, 4]))], &[2, 4], &[2, 3, 0, 1, 6, 7, 4, 5]);
}

#[test]
fn an_index_moves_from_the_name_to_an_axis_from_any_form() {
    let text = "block model { param e.[2].w [3] or all [3, 2] <=> x [2, 3] }";
    assert_maps(
        text,
        &[("e.0.w", counting(0, &[3])), ("e.1.w", counting(10, &[3]))],
        &[2, 3],
        &[0, 1, 2, 10, 11, 12],
    );
    assert_maps(text, &[("all", counting(0, &[3, 2]))], &[2, 3], &[0, 2, 4, 1, 3, 5]);
}

#[test]
fn elements_repeat() {
    let text = "block model { param a: a [2], b: b [2] <=> x [2*(a:1 + b:~3)] }";
    let hf = [("a", counting(0, &[2])), ("b", counting(10, &[2]))];
    assert_maps(text, &hf, &[8], &[0, 10, 10, 10, 1, 11, 11, 11]);
}

#[test]
fn layers_stack_and_lose_one() {
    let text = "block model {\n for l in 2 {\n under n.{l} <=> {l @pp} { norm w <=> x [2] minus 1 }\n }\n}";
    assert_maps(
        text,
        &[("n.0.w", counting(0, &[2])), ("n.1.w", counting(10, &[2]))],
        &[2, 2],
        &[-1, 0, 9, 10],
    );
}

#[test]
fn expressions_read_as_in_python() {
    let config =
        Config::parse(br#"{"model_type": "test", "kinds": ["a", "b"], "tower": {"depth": 2}}"#).unwrap();
    for (expr, value) in [
        ("1 + 2 * 3 - 7 // 2 % 2", "6"),
        ("config.absent ?? 9 / 2", "4.5"),
        ("true == 1 and 0 in [false]", "true"),
        ("[7 % -2, -7 % 2, -7 // 2, 1E+2]", "[-1,1,-4,100]"),
        ("[config.tower != null, config.tower == null, config.absent == null]", "[true,false,true]"),
        ("not 1 > 2 and \"b\" in config.kinds", "true"),
        ("[sum(numbers(\"3, 14,\")), len(numbers([5]))]", "[17,1]"),
        ("[int(kind == \"a\") for kind in config.kinds]", "[1,0]"),
        ("\"{config.kinds[1]}{-1e-1}\" if max(1, 2) == 2 else null", "\"b-0.1\""),
    ] {
        let family = family(&format!("flag --x = {expr}\nblock model {{}}")).unwrap();
        assert_eq!(family.flags(&config, &Setting::default()).unwrap()["--x"].to_string(), value);
    }
}

#[test]
fn mistakes_are_named_with_their_place() {
    for (text, message) in [
        ("block model { param w [2, 3] <=> x [2, 4] }", "is 2*4 here, but 2*3"),
        ("block model { param a: a [2], b: b [2] <=> x [a:2] }", "the part `b` is missing"),
        ("block model { param a [2], b [2] <=> x [2] }", "stands twice"),
        ("block model { param w [2, 3, 2] <=> x [2, 2, 3] }", "2 stands twice"),
        ("block model { param w [2, a:2 + b:2] <=> x [a:2 + b:2, 2] }", "2 stands twice"),
        ("block model { param w [2*~3] <=> x [2] }", "only on the right"),
        ("block model { param w [2] <=> x [2*~3*~4] }", "may have one `~`"),
        ("block model { param w <=> x }", "needs a shape"),
        ("block model { param w [2 @tp, 3] <=> x [3, 2] }", "belongs on the right"),
        ("block model { for l in 2 { under a.{l @pp} <=> b.{l} {} } }", "belongs on the right"),
        ("block model {\n param w [2]\n section mtp { copy v of typo }\n}", "no rule maps typo"),
        ("flag --x = 1 == 1 == 1", "do not chain"),
        ("block model { section Audio {} }", "in lower case"),
        ("block model { section language {} }", "not `language`"),
        ("parts a.weight = x, y, x\nblock model {}", "x stands twice"),
        ("memory a..b = c\nblock model {}", "expected words with dots"),
        ("stage a = middle\nblock model {}", "one of `first`, `last`"),
        ("family other for slime", "only one `family`"),
        ("block model { param w [H] }", "`H` is not defined"),
        ("block model { weight w [2] }", "starts no statement"),
        ("block model { use other(1) }\nblock other {}", "takes 0 argument"),
        ("block model {", "never closed"),
        ("let typo = 1\nblock model {}", "never used"),
        ("let H = config.width\nblock model { param w [H] }", "config.json has no width"),
        ("let H = 3 / 2\nblock model { param w [H] }", "H is 1.5"),
        ("block model {\n param a <=> x [2]\n param b <=> x [2]\n}", "x is mapped twice"),
        ("include nothing\nblock model {}", "is not there"),
        ("block model { use model }", "deeper than the limit"),
        ("let H = H\nblock model { param w [H] }", "deeper than the limit"),
        ("block model { for a in 1e12 {} }", "beyond the limit"),
        ("block model { param w.[4000000000] [2] }", "beyond the limit"),
        (&format!("flag --x = {}", "(".repeat(1000)), "deeper than the limit"),
        (&format!("flag --x = 1{}", " + 1".repeat(1000)), "deeper than the limit"),
    ] {
        let error = expanded(text).unwrap_err().to_string();
        assert!(error.contains(message) && error.contains("test.zoo:"), "{error}");
    }
    let error = expanded("block model {\n  param w [Typo]\n}").unwrap_err().to_string();
    assert!(error.ends_with("4 |   param w [Typo]\n  |            ^^^^"), "{error}");
}

#[test]
fn experts_must_divide_even_in_groups() {
    let layout = expanded("block model { param x [2*(a:1 + b:1) @ep] }").unwrap();
    let parallelism = Parallelism { ep: 8, ..Parallelism::default() };
    assert!(layout.stored().unwrap()["x"].chunks("x", &parallelism).is_err());
}

#[test]
fn a_share_names_the_boxes_that_it_holds() {
    let rule = "expert w [4, a:6 + b:2] <=> a: e.weight.a [4 @ep, 6 @etp], b: e.weight.b [4 @ep, 2]";
    let text = format!(
        "parts e.weight = b, a\nblock model {{ for l in 3 {{ under {{l}} <=> l.{{l @pp}} {{ {rule} }} }} }}"
    );
    let parameter = expanded(&text).unwrap().parameters().unwrap().remove(2);
    let sizes = Parallelism { ep: 2, etp: 2, ..Parallelism::default() };
    let share = parameter.share(&sizes, Position { ep: 1, etp: 1, ..Position::default() }, 0).unwrap();
    let pieces =
        share.pieces.iter().map(|piece| format!("{}{} at {}", piece.key, piece.of_stored, piece.of_share));
    assert_eq!((parameter.name.written(Some(1), 0), &share.shape[..]), ("l.1.e.weight0".into(), &[5][..]));
    assert_eq!(
        Vec::from_iter(pieces),
        ["l.e.weight.b[2..3, 2..3, 0..2] at [0..2]", "l.e.weight.a[2..3, 2..3, 3..6] at [2..5]"]
    );
}

#[test]
fn every_built_in_family_checks() {
    assert!(Library::default().families().unwrap().iter().any(|family| family.name() == "llama"));
}

#[test]
fn stages_may_be_uneven() {
    let stages = |pp, first_stage_layers, last_stage_layers, layers| {
        Parallelism { pp, first_stage_layers, last_stage_layers, ..Parallelism::default() }
            .stages(layers)
            .ok()
    };
    assert_eq!(stages(4, None, None, 61), Some(vec![16, 16, 16, 13]));
    assert_eq!(stages(4, None, None, 5), Some(vec![1, 1, 1, 2]));
    assert_eq!(stages(4, Some(7), Some(6), 61), Some(vec![7, 24, 24, 6]));
    assert_eq!(stages(2, Some(1), Some(3), 4), Some(vec![1, 3]));
    for refused in [stages(4, None, Some(5), 61), stages(5, None, None, 4), stages(2, Some(1), Some(1), 4)] {
        assert_eq!(refused, None);
    }
}
