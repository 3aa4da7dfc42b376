//! Reads SentencePiece's model file, which is one message of Protocol Buffers.

/// What a SentencePiece model knows.
#[derive(Default)]
pub struct Pieces {
    /// In the order of their ids.
    pub pieces: Vec<String>,
    pub scores: Vec<f32>,
    /// The bytes of everything else that decides how a text is cut.
    pub rules: Vec<u8>,
}

// The numbers of the fields in sentencepiece_model.proto.
const PIECES: u64 = 1;
const TRAINER: u64 = 2;
const NORMALIZER: u64 = 3;
const PIECE_TEXT: u64 = 1;
const PIECE_SCORE: u64 = 2;
const PIECE_TYPE: u64 = 3;
/// The trainer's fields that encoding reads, with their defaults: the algorithm, whether a space ends a
/// word, and byte fallback.
const TRAINER_RULES: [(u64, u8); 3] = [(3, 1), (24, 0), (35, 0)];
/// The normalizer's: its table, and three switches for white space.
const NORMALIZER_TABLE: u64 = 2;
const NORMALIZER_RULES: [(u64, u8); 3] = [(3, 1), (4, 1), (5, 1)];
const NORMAL_PIECE: u8 = 1;

/// `None` if the bytes are no such model.
pub fn parse(bytes: &[u8]) -> Option<Pieces> {
    let mut model = Pieces::default();
    let top = fields(bytes)?;
    for (_, piece) in top.iter().filter(|(number, _)| *number == PIECES) {
        let piece = fields(piece)?;
        model.pieces.push(String::from_utf8(find(&piece, PIECE_TEXT)?.to_vec()).ok()?);
        let score = find(&piece, PIECE_SCORE).unwrap_or(&[0; 4]);
        model.scores.push(f32::from_le_bytes(score.try_into().ok()?));
        model.rules.extend(find(&piece, PIECE_TYPE).unwrap_or(&[NORMAL_PIECE]));
    }
    let trainer = fields(find(&top, TRAINER).unwrap_or_default())?;
    let normalizer = fields(find(&top, NORMALIZER).unwrap_or_default())?;
    for (message, rules) in [(&trainer, TRAINER_RULES), (&normalizer, NORMALIZER_RULES)] {
        for (number, default) in rules {
            model.rules.extend(find(message, number).unwrap_or(&[default]));
        }
    }
    model.rules.extend(find(&normalizer, NORMALIZER_TABLE).unwrap_or_default());
    (!model.pieces.is_empty()).then_some(model)
}

fn find<'a>(fields: &[(u64, &'a [u8])], wanted: u64) -> Option<&'a [u8]> {
    fields.iter().rfind(|(number, _)| *number == wanted).map(|(_, value)| *value)
}

/// Each field's number and the bytes of its value.
fn fields(mut bytes: &[u8]) -> Option<Vec<(u64, &[u8])>> {
    let mut found = Vec::new();
    while !bytes.is_empty() {
        let key = varint(&mut bytes)?;
        let length = match key % 8 {
            0 => varint_length(bytes)?,
            1 => 8,
            2 => usize::try_from(varint(&mut bytes)?).ok()?,
            5 => 4,
            _ => return None,
        };
        found.push((key / 8, bytes.split_off(..length)?));
    }
    Some(found)
}

fn varint_length(bytes: &[u8]) -> Option<usize> {
    Some(bytes.iter().take(10).position(|byte| *byte < 0x80)? + 1)
}

fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let digits = bytes.split_off(..varint_length(bytes)?)?;
    Some(digits.iter().rev().fold(0, |value, digit| value << 7 | u64::from(digit & 0x7f)))
}
