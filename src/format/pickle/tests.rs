use serde_json::json;

use super::{Pickle, Writer};

fn parse(bytes: &[u8]) -> Pickle {
    Pickle::parse(bytes.into()).unwrap()
}

fn refusal(bytes: Vec<u8>) -> String {
    let error = Pickle::parse(bytes).err().expect("it should be refused");
    assert!(error.is_damage());
    error.to_string()
}

fn repeated(start: &[u8], unit: &[u8], count: usize) -> Vec<u8> {
    [b"\x80\x04", start, &unit.repeat(count), b"."].concat()
}

#[test]
fn reads_what_python_writes() {
    // pickle.dumps({"n": [255, 256, -1, 2**31, -2**40, 0.5, None, True], "é": ({1}, frozenset([2]))}, protocol)
    let protocol_5 = b"\x80\x05\x95A\x00\x00\x00\x00\x00\x00\x00}\x94(\x8c\x01n\x94]\x94(K\xffM\x00\x01\
        J\xff\xff\xff\xff\x8a\x05\x00\x00\x00\x80\x00\x8a\x06\x00\x00\x00\x00\x00\xffG?\xe0\x00\x00\x00\x00\x00\x00\
        N\x88e\x8c\x02\xc3\xa9\x94\x8f\x94(K\x01\x90(K\x02\x91\x94\x86\x94u.";
    let expected = json!({"n": [255, 256, -1, 1u64 << 31, -(1i64 << 40), 0.5, null, true], "é": [[1], [2]]});
    assert_eq!(parse(protocol_5).root().to_json().unwrap(), expected);
}

#[test]
fn an_object_that_is_filled_after_it_is_memoized_is_shared() {
    let pickle = parse(b"\x80\x02]q\x00h\x00K\x07a\x86.");
    assert_eq!(pickle.root().to_json().unwrap(), json!([[7], [7]]));
}

#[test]
fn a_call_is_only_recorded() {
    let pickle = parse(b"\x80\x02cos\nsystem\nX\x04\x00\x00\x00true\x85R.");
    assert_eq!(pickle.root().to_json().unwrap(), "system(true)");
}

#[test]
fn what_is_written_is_read() {
    let many: Vec<String> = (0..2500).map(|index| format!("name {}", index % 700)).collect();
    let value = json!({"ints": [0, 255, 256, 65536, -1, i64::MIN, 1u64 << 32], "many": many, "x": 1e-6});
    let mut writer = Writer::new(2);
    writer.json(&value);
    assert_eq!(parse(&writer.finish()).root().to_json().unwrap(), value);
}

#[test]
fn byte_strings_are_located_without_being_read() {
    let mut writer = Writer::new(4);
    let head = writer.break_for_bytes(100_000);
    let pickle = parse(&[head, vec![0xff; 100_000], writer.finish()].concat());
    assert_eq!((pickle.root().bytes(), pickle.end()), (Some(11..100_011), 100_012));
}

#[test]
fn malformed_pickles_are_refused() {
    for (bytes, cause) in [
        (&b""[..], "truncated"),
        (b"(lp0\n.", "protocol 2 to 5"),
        (b"\x80\x02.", "operands"),
        (b"\x80\x02N(\x85.", "operands"),
        (b"\x80\x02Nt.", "mark"),
        (b"\x80\x02h\x00.", "before it is set"),
        (b"\x80\x02}(Nu.", "cannot hold"),
        (b"\x80\x02NNb.", "no object"),
        (b"\x80\x04\x8e\xff\xff\xff\xff\xff\xff\xff\xff.", "truncated"),
        (b"\x80\x02\xff", "unknown opcode 0xff"),
    ] {
        assert!(refusal(bytes.into()).contains(cause), "{bytes:?}");
    }
}

#[test]
fn each_limit_holds() {
    for (bytes, limit) in [
        (repeated(b"", b"(", 1001), "nesting depth"),
        (repeated(b"", b"N", 1 << 21), "stack depth"),
        (repeated(b"N", b"\x85", 1 << 21), "objects"),
        (repeated(b"N", b"\x94", 1 << 21), "memo entries"),
        (repeated(b"N", b"r\xff\xff\xff\x7f", 1), "memo entries"),
        (repeated(b"", b"X\x01\x00\x00\x01", 1), "a string of"),
    ] {
        let message = refusal(bytes);
        assert!(message.contains("exceeds a limit") && message.contains(limit), "{message}");
    }
}

#[test]
fn cycles_and_doubling_do_not_expand_without_end() {
    assert!(parse(b"\x80\x02]q\x00h\x00a.").root().to_json().is_ok());
    let doubled = parse(&repeated(b"N", b"2\x86", 60));
    assert!(doubled.root().to_json().unwrap_err().to_string().contains("expands"));
}
