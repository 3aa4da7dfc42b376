use serde_json::{Value, json};

use super::compare::disagreements;
use super::table::{DERIVED, KNOWN};
use super::{pattern, words};
use crate::mapping::Flags;
use crate::settings::same;

fn flags(line: &str) -> Flags {
    words::read(&line.split(' ').map(String::from).collect::<Vec<_>>()).unwrap()
}

fn differing(given: &str, expected: &str) -> Vec<String> {
    let sizes = "--num-layers 4 --hidden-size 48 --num-attention-heads 6";
    let (given, expected) = (flags(&format!("{sizes} {given}")), flags(&format!("{sizes} {expected}")));
    disagreements(&given, &expected).into_iter().map(|one| one.flag).collect()
}

#[test]
fn patterns_mean_what_they_do_in_python() {
    for (text, value) in [
        ("3", json!(3)),
        ("[0]*2+[1]*3", json!([0, 0, 1, 1, 1])),
        ("([1]*2+[0])*2", json!([1, 1, 0, 1, 1, 0])),
        ("2*[0, 1,]+[1]*(1+1)+[0]*0", json!([0, 1, 0, 1, 1, 1])),
    ] {
        assert_eq!(pattern::parse(text).unwrap(), value, "{text}");
    }
    let deep = "(".repeat(1000);
    for text in ["", "[1", "[1]+1", "[1]*[1]", "[[1]]", "[1]**2", "[1]*99999999999", "exit()", "1 2", &deep] {
        assert!(pattern::parse(text).is_err(), "{text}");
    }
}

#[test]
fn every_short_list_is_written_as_it_is_read() {
    for length in 0..=8 {
        for bits in 0..1u32 << length {
            let items: Vec<Value> = (0..length).map(|at| (bits >> at & 1).into()).collect();
            assert_eq!(pattern::parse(&pattern::write(&items)).unwrap(), Value::from(items));
        }
    }
}

#[test]
fn the_defaults_are_those_of_megatrons_parser() {
    // What Megatron makes of no value, and one default that 0.21 changed.
    let apart = [
        "yarn_",
        "rotary_seq_len_interpolation_factor",
        "moe_router_topk_scaling_factor",
        "moe_grouped_gemm",
    ];
    let mut compared = 0;
    for known in KNOWN.iter().filter(|known| !apart.iter().any(|start| known.field.starts_with(start))) {
        let Some(default) =
            [known.field].into_iter().chain(known.fields()).find_map(|field| DERIVED.defaults.get(field))
        else {
            continue;
        };
        assert!(same(default, &known.entry.default), "{}: {default}", known.flag);
        compared += 1;
    }
    assert!(compared > 80, "{compared}");
}

#[test]
fn spellings_of_one_model_agree() {
    for (given, expected) in [
        ("--rotary-base=5 --lr 1e-4 --rotary-base 1e6", "--rotary-base 1000000"),
        ("--use-rotary-position-embeddings", "--position-embedding-type rope --kv-channels 8"),
        ("--layernorm-epsilon 0.000001", "--norm-epsilon 1e-6"),
        ("--bf16", "--group-query-attention --num-query-groups 6 --add-qkv-bias --vocab-size 9"),
        ("--num-experts 2 --moe-layer-freq 2", "--num-experts 2 --moe-layer-freq [1,0]*2"),
        (
            "--window-size (7,0) --window-attn-skip-freq 2",
            "--window-size 7,0 --window-attn-skip-freq [1,0]*2",
        ),
        ("--num-experts 2 --moe-router-num-groups 1 --moe-router-group-topk 1", "--num-experts 2"),
        ("--swiglu", "--swiglu --ffn-hidden-size 128"),
    ] {
        assert_eq!(differing(given, expected), [""; 0], "{given}");
    }
}

#[test]
fn other_models_differ_in_the_flag_to_mend() {
    for (given, expected, flag) in [
        ("--num-query-groups 2", "--group-query-attention --num-query-groups 2", "--group-query-attention"),
        ("--bf16", "--rotary-base 500000", "--rotary-base"),
        ("--qk-layernorm", "", "--qk-layernorm"),
        (
            "--use-rope-scaling --rotary-scaling-factor 32",
            "--use-rope-scaling --rope-scaling-factor 32",
            "--rope-scaling-factor",
        ),
        ("--num-experts 2", "--num-experts 2 --moe-layer-freq [0]+[1]*3", "--moe-layer-freq"),
        ("--bf16", "--only-in-a-mapping 3", "--only-in-a-mapping"),
    ] {
        assert_eq!(differing(given, expected), [flag], "{given}");
    }
}
