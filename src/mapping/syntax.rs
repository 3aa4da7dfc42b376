//! A mapping file as it is written. A word is the [`Span`] that holds it.

use super::span::Span;
use super::terms::{Framework, Mark, Role, Section, Side};

#[derive(Default)]
pub struct File {
    pub model_types: Vec<Span>,
    pub frameworks: Vec<Framework>,
    pub includes: Vec<Span>,
    pub definitions: Vec<Definition>,
}

/// Something named at the top of a file. A file that includes this one may define it again.
pub struct Definition {
    pub kind: DefinitionKind,
    pub name: Span,
    pub parameters: Vec<Span>,
    pub body: Body,
    /// All of it, as it is written.
    pub text: Span,
}

/// Each kind has names of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DefinitionKind {
    Value,
    Block,
    Flag,
    Default,
    Memory,
    Parts,
    Stage,
}

pub enum Body {
    Expr(Expr),
    /// One of these values, chosen by the tensors present.
    Variant(Vec<Expr>),
    Block(Vec<Statement>),
    /// What follows `=` after `memory`, `parts` or `stage`.
    Words(Vec<Span>),
}

pub enum Statement {
    Let { name: Span, value: Expr },
    Use { block: Span, arguments: Vec<Expr> },
    If { condition: Expr, then: Vec<Statement>, otherwise: Vec<Statement> },
    For { index: Span, over: Expr, body: Vec<Statement> },
    Under { hf: Name, sharded: Name, body: Vec<Statement> },
    Section { section: Section, body: Vec<Statement> },
    Unchanged(Vec<Statement>),
    Stack { kinds: Expr, body: Vec<Statement> },
    Require { condition: Expr, message: Expr, way_out: Option<Expr> },
    Note(Expr),
    Copy { side: Side, optional: bool, name: Name, of: Name },
    Ignore(Name),
    Initial { rule: Rule, value: Expr },
    ExtraState(Name),
    Rule(Rule),
}

pub struct Rule {
    pub span: Span,
    pub role: Role,
    pub hf: Vec<Form>,
    pub sharded: Vec<Form>,
    pub minus_one: bool,
    pub spares: Vec<Spare>,
}

/// A part of the sharded side that a Hugging Face form may lack.
#[derive(Clone, Debug)]
pub struct Spare {
    pub label: String,
    pub filling: Filling,
}

#[derive(Clone, Debug)]
pub enum Filling {
    Number(f32),
    /// The part with this label. If that is spare too, it is listed earlier.
    Copy(String),
}

/// One way to store a rule's elements.
#[derive(Clone)]
pub struct Form {
    pub span: Span,
    /// What follows `as`.
    pub name: Option<Span>,
    pub items: Vec<Item>,
}

#[derive(Clone)]
pub struct Item {
    pub label: Option<Span>,
    pub name: Name,
    /// Absent only while parsing, which fills it in from another form.
    pub shape: Option<Vec<Axis>>,
}

#[derive(Clone)]
pub struct Name {
    pub span: Span,
    pub parts: Vec<NamePart>,
}

#[derive(Clone)]
pub enum NamePart {
    Text(Span),
    /// `{l}`, perhaps with a mark.
    Value(Expr, Option<LayerMark>),
    /// `[E]`: an axis whose index stands in the name.
    Axis(Axis),
}

#[derive(Clone, Copy, PartialEq)]
pub enum LayerMark {
    Pipeline,
    Stack,
}

/// Parts end to end.
pub type Axis = Vec<Part>;

/// A product, the last factor running fastest.
#[derive(Clone)]
pub struct Part {
    pub label: Option<Span>,
    pub factors: Vec<Factor>,
    pub mark: Option<Mark>,
}

#[derive(Clone)]
pub enum Factor {
    /// A named size or a number.
    Size(Span),
    /// `~D`: so many copies of each element.
    Copies(Span),
    Sum(Axis),
}

#[derive(Clone)]
pub struct Expr {
    pub span: Span,
    pub kind: Box<ExprKind>,
}

#[derive(Clone)]
pub enum ExprKind {
    Null,
    Bool(bool),
    Number(f64),
    /// Text with `{…}` in it.
    Text(Vec<Expr>),
    /// The text of the span itself.
    Literal,
    /// A dotted path into the config.
    Config(String),
    Name(Span, Vec<Expr>),
    List(Vec<Expr>),
    Each {
        value: Expr,
        index: Span,
        over: Expr,
    },
    Index(Expr, Expr),
    Not(Expr),
    Negative(Expr),
    /// `or`, `and` and `??`, which look at the right side only if they must.
    Or(Expr, Expr),
    And(Expr, Expr),
    IfNull(Expr, Expr),
    Binary(Operator, Expr, Expr),
    Choice {
        condition: Expr,
        then: Expr,
        otherwise: Expr,
    },
}

/// An operator that looks at both sides.
#[derive(Clone, Copy, PartialEq)]
pub enum Operator {
    Equal,
    NotEqual,
    In,
    NotIn,
    Less,
    AtMost,
    Greater,
    AtLeast,
    Add,
    Subtract,
    Multiply,
    Divide,
    FloorDivide,
    Remainder,
}

impl Form {
    /// Whether ranks share out any of its axes.
    pub fn has_mark(&self) -> bool {
        self.items.iter().flat_map(Item::axes).flatten().any(|part| part.mark.is_some())
    }
}

impl Name {
    pub fn marks_layer(&self) -> bool {
        self.parts.iter().any(|part| matches!(part, NamePart::Value(_, Some(_))))
    }
}

impl Item {
    /// The axis in the name, if there is one, and then those of the shape.
    pub fn axes(&self) -> impl Iterator<Item = &Axis> {
        let in_name = self.name.parts.iter().filter_map(|part| match part {
            NamePart::Axis(axis) => Some(axis),
            _ => None,
        });
        in_name.chain(self.shape.iter().flatten())
    }
}
