//! A call's Python arguments, checked and turned into a raw call.

use muster::{
    Compression, Dtype, Kind, Received, Reduction,
    raw::{ANY, Call, Side},
};
use muster_api::ANY_LIVING;
use pyo3::{ffi, prelude::*, types::PyList};

use crate::{
    error::{Result, invalid},
    item::Item,
    tensor::Torch,
    view::{Role, View},
};

pub(crate) type Argument<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

/// The arguments of `Group.run` and `Group.post`.
pub(crate) struct Arguments<'a, 'py> {
    pub(crate) kind: &'a str,
    pub(crate) out: Argument<'a, 'py>,
    pub(crate) x: Argument<'a, 'py>,
    pub(crate) op: Argument<'a, 'py>,
    pub(crate) root: Argument<'a, 'py>,
    pub(crate) tag: Argument<'a, 'py>,
    pub(crate) out_counts: Argument<'a, 'py>,
    pub(crate) x_counts: Argument<'a, 'py>,
    pub(crate) compress: Argument<'a, 'py>,
}

/// A call's input or output.
#[derive(Default)]
struct Operand {
    whole: Option<View>,
    /// Instead of `whole`, for a list with one buffer for each rank.
    blocks: Vec<View>,
    counts: Vec<u64>,
    displacements: Vec<u64>,
    address: u64,
    len: u64,
}

/// A checked call, which keeps its buffers alive.
pub(crate) struct Operands {
    call: Call<'static>,
    input: Operand,
    output: Operand,
    /// The call's elements in one item of the buffers.
    pub(crate) elements_per_item: u64,
}

/// A rank, a tag or a color.
#[inline]
pub(crate) fn small_number(name: &str, value: &Bound<'_, PyAny>) -> Result<u32> {
    let number = value.extract::<i32>().ok().and_then(|number| u32::try_from(number).ok());
    number.ok_or_else(|| invalid(name, format!("expected a whole number from 0 to 2**31 - 1, not {value:?}")))
}

#[inline]
fn reduction(op: Argument) -> Result<Reduction> {
    let parsed = op.and_then(|op| op.extract::<&str>().ok()?.parse().ok());
    parsed.ok_or_else(|| {
        let given = op.map_or("None".into(), |op| format!("{op:?}"));
        invalid("op", format!("{given} is none of sum prod min max avg land lor lxor band bor bxor minloc maxloc"))
    })
}

fn compression(name: &Bound<'_, PyAny>) -> Result<Compression> {
    let parsed = name.extract::<&str>().ok().and_then(|name| name.parse().ok());
    parsed.ok_or_else(|| invalid("compress", format!(r#"expected "bf16", "int8" or None, not {name:?}"#)))
}

#[inline]
pub(crate) fn view_of(object: &Bound<'_, PyAny>, role: Role) -> Result<View> {
    // SAFETY: the object is alive, and the GIL is held.
    if unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } != 0 {
        return View::of_buffer(object, role);
    }
    let Some(torch) = Torch::of(object) else {
        let found = object.get_type().name()?;
        return Err(invalid(role.name, format!("expected an array, a tensor or a buffer, not {found}")));
    };
    torch.view(object, role)
}

/// The dtype that carries items such as the view's, and how many of its elements make one item.
#[inline]
pub(crate) fn carrier(view: &View, name: &str, reduction: Option<Reduction>) -> Result<(Dtype, u64)> {
    let Some(op) = reduction else {
        return Ok(if let Item::Number(dtype) = view.item { (dtype, 1) } else { (Dtype::U8, view.item_size as u64) });
    };
    match (&view.item, op.is_located()) {
        (&Item::Number(dtype), false) | (&Item::Located(dtype), true) if op.check(dtype).is_ok() => Ok((dtype, 1)),
        (Item::Number(_), false) => Err(invalid("op", format!("{op} has no meaning for {}", view.item))),
        (item, false) => Err(invalid(name, format!("{op} needs numbers, not {item}"))),
        (item, true) => {
            let wanted = r#"numpy.dtype([("value", "f4"), ("index", "i8")], align=True)"#;
            Err(invalid(name, format!("{op} needs records such as {wanted}, not {item}")))
        }
    }
}

fn overlap(views: &[View]) -> bool {
    let mut spans: Vec<_> =
        views.iter().filter(|view| view.len > 0).map(|view| (view.address.addr(), view.len)).collect();
    spans.sort_unstable();
    spans.windows(2).any(|pair| pair[0].0 + pair[0].1 > pair[1].0)
}

impl Operand {
    #[inline]
    fn new(object: Argument, role: Role, may_be_list: bool) -> Result<Operand> {
        let object = object.ok_or_else(|| invalid(role.name, "this rank needs a buffer here, not None"))?;
        if let Some(list) = may_be_list.then(|| object.cast::<PyList>().ok()).flatten() {
            let blocks = list.iter().map(|block| view_of(&block, role)).collect::<Result<_>>()?;
            return Ok(Operand { blocks, ..Operand::default() });
        }
        let view = view_of(object, role)?;
        let (address, len) = (view.address.expose_provenance() as u64, view.len as u64);
        Ok(Operand { whole: Some(view), address, len, ..Operand::default() })
    }

    #[inline]
    fn views(&mut self) -> impl Iterator<Item = &mut View> {
        self.whole.iter_mut().chain(&mut self.blocks)
    }

    /// Describes a list's buffers as blocks of one span, so that they need not be joined.
    fn span_blocks(&mut self, role: Role, element: u64, size: u32) -> Result<()> {
        if self.blocks.len() != size as usize {
            return Err(invalid(role.name, format!("{} buffers are given for a group of {size}", self.blocks.len())));
        }
        let start = |view: &View| view.address.expose_provenance() as u64;
        // Outputs that overlap are filled from copies in rank order, so the last rank's data stays.
        let overlap = role.written && overlap(&self.blocks);
        let stays = |view: &View| !overlap && start(view).is_multiple_of(element);
        let placed = self.blocks.drain(..).map(|view| if stays(&view) { Ok(view) } else { view.copied(role) });
        self.blocks = placed.collect::<Result<_>>()?;
        let filled = || self.blocks.iter().filter(|view| view.len > 0);
        self.address = filled().map(start).min().unwrap_or(0);
        self.len = filled().map(|view| start(view) + view.len as u64 - self.address).max().unwrap_or(0);
        let place = |view: &View| (view.len as u64 / element, start(view).saturating_sub(self.address) / element);
        (self.counts, self.displacements) = self.blocks.iter().map(place).unzip();
        Ok(())
    }

    /// Cuts the buffer into a block for each rank.
    fn cut(&mut self, counts: Argument, name: &str, [per_item, element]: [u64; 2], size: u32) -> Result<()> {
        let read = |counts: &Bound<'_, PyAny>| counts.try_iter()?.map(|count| count?.extract::<u64>()).collect();
        let counts: Option<PyResult<Vec<u64>>> = counts.map(read);
        let Some(Ok(counts)) = counts else { return Err(invalid(name, "expected whole numbers, none negative")) };
        if counts.len() != size as usize {
            return Err(invalid(name, format!("{} are given for a group of {size}", counts.len())));
        }
        let total: u128 = counts.iter().map(|&count| u128::from(count)).sum();
        let held = self.len.checked_div(per_item * element).unwrap_or(0);
        if total > held.into() {
            return Err(invalid(name, format!("they add up to {total}, but the buffer holds {held}")));
        }
        self.counts = counts.into_iter().map(|count| count * per_item).collect();
        Ok(())
    }

    #[inline]
    fn side(&self) -> Side<'_> {
        Side { address: self.address, len: self.len, counts: &self.counts, displacements: &self.displacements }
    }
}

impl Arguments<'_, '_> {
    /// What the arguments other than the buffers and their counts say.
    #[inline]
    fn call(&self) -> Result<Call<'static>> {
        let kind: Kind = self.kind.parse().map_err(|_| invalid("kind", self.kind))?;
        let mut call = Call::new(kind, Dtype::U8, 0);
        let number = |name, value: Argument| match value {
            Some(value) => small_number(name, value),
            None if kind == Kind::Recv => Ok(ANY),
            None => Err(invalid(name, "expected a whole number, not None")),
        };
        if kind == Kind::Send {
            (call.root, call.tag) = (number("dest", self.root)?, number("tag", self.tag)?);
        } else if kind == Kind::Recv {
            let is_any_living = self.root.is_some_and(|root| root.extract::<&str>().is_ok_and(|word| word == "living"));
            call.root = if is_any_living { ANY_LIVING } else { number("source", self.root)? };
            call.tag = number("tag", self.tag)?;
        } else if kind.has_root() {
            call.root = number("root", self.root)?;
        }
        call.reduction = kind.reduces().then(|| reduction(self.op)).transpose()?;
        call.compression = self.compress.map(compression).transpose()?;
        Ok(call)
    }
}

impl Operands {
    /// Checks the call of `rank` in a group of `size`.
    #[inline]
    pub(crate) fn new(given: &Arguments, rank: u32, size: u32) -> Result<Operands> {
        let mut call = given.call()?;
        let kind = call.kind;
        if kind == Kind::Barrier {
            return Ok(Operands { call, input: Operand::default(), output: Operand::default(), elements_per_item: 1 });
        }
        let is_root = rank == call.root;
        let (gives, takes) = match kind {
            Kind::Send => (true, false),
            Kind::Recv => (false, true),
            Kind::Broadcast => (is_root, !is_root),
            Kind::Scatter | Kind::Scatterv => (is_root, true),
            Kind::Reduce | Kind::Gather | Kind::Gatherv => (true, is_root),
            Kind::Exscan => (true, rank > 0),
            _ => (true, true),
        };
        let same = given.out.zip(given.x).is_some_and(|(out, x)| out.is(x));
        let x_role = Role { name: "x", written: false };
        let out_role = Role { name: if same || kind == Kind::Recv { "x" } else { "out" }, written: true };
        let counted = [kind.splits_input(), kind.splits_output()].map(|splits| splits && kind.is_uneven());
        let mut output = match takes {
            true => Operand::new(given.out, out_role, counted[1] && given.out_counts.is_none())?,
            false => Operand::default(),
        };
        let mut input = match gives {
            true if same && output.whole.is_some() => {
                Operand { address: output.address, len: output.len, ..Operand::default() }
            }
            true => Operand::new(given.x, x_role, counted[0] && given.x_counts.is_none())?,
            false => Operand::default(),
        };

        let mut views = input.views().map(|view| (view, "x")).chain(output.views().map(|view| (view, out_role.name)));
        let (first, first_name) = views.next().ok_or_else(|| invalid("x", "no buffer is given"))?;
        if let Some((other, name)) = views.find(|(view, _)| view.item != first.item) {
            return Err(invalid(name, format!("its dtype is {}, but {first_name} has {}", other.item, first.item)));
        }
        drop(views);
        let elements_per_item;
        (call.dtype, elements_per_item) = carrier(first, first_name, call.reduction)?;
        let element = call.dtype.element_size(call.reduction);

        let names = if kind == Kind::Alltoallv { ["send_counts", "recv_counts"] } else { ["counts"; 2] };
        for (operand, wanted, counts, name, role) in [
            (&mut input, gives && counted[0], given.x_counts, names[0], x_role),
            (&mut output, takes && counted[1], given.out_counts, names[1], out_role),
        ] {
            match wanted {
                true if operand.blocks.is_empty() => operand.cut(counts, name, [elements_per_item, element], size)?,
                true => operand.span_blocks(role, element, size)?,
                false => {}
            }
        }

        // Each side that no counts describe holds exactly one block, or one for each rank.
        let blocks = [kind.splits_input(), kind.splits_output()].map(|splits| if splits { size.into() } else { 1 });
        let items = |elements: u64| elements / elements_per_item.max(1);
        let (given_len, taken_len) = (input.len / element, output.len / element);
        if gives && !counted[0] {
            if !items(given_len).is_multiple_of(blocks[0]) {
                return Err(invalid(
                    "x",
                    format!("its {} elements do not divide among {size} ranks", items(given_len)),
                ));
            }
            call.count = given_len / blocks[0];
            if takes && !counted[1] && taken_len != call.count * blocks[1] {
                let (held, needed) = (items(taken_len), items(call.count * blocks[1]));
                return Err(invalid(out_role.name, format!("it holds {held} elements, but the result has {needed}")));
            }
        } else if takes && !counted[1] {
            call.count = taken_len;
        }
        Ok(Operands { call, input, output, elements_per_item })
    }

    /// Refuses a buffer whose elements would be copied whole, before they exist.
    pub(crate) fn check_contiguous(&mut self) -> Result<()> {
        let in_place = self.input.whole.is_none();
        for (operand, name) in [(&mut self.input, "x"), (&mut self.output, if in_place { "x" } else { "out" })] {
            if operand.views().any(|view| view.strided.is_some()) {
                return Err(invalid(name, "with delta=True its elements must lie back to back, in row-major order"));
            }
        }
        Ok(())
    }

    /// Packs strided buffers and gives the call. Needs no GIL.
    #[inline]
    pub(crate) fn prepare(&mut self) -> Call<'_> {
        // An output is packed too, since the operation may leave some of it alone.
        self.input.views().chain(self.output.views()).for_each(View::pack);
        self.call()
    }

    /// The call, whose strided buffers may not have been packed yet.
    #[inline]
    pub(crate) fn call(&self) -> Call<'_> {
        Call { input: self.input.side(), output: self.output.side(), ..self.call }
    }

    /// Lets go of the buffers. Freeing one tensor may let other threads run, so all are unpinned first.
    pub(crate) fn release(mut self) {
        self.input.views().chain(self.output.views()).for_each(View::unpin);
    }

    /// Unpacks the output of a prepared call that has finished. Needs no GIL.
    #[inline]
    pub(crate) fn deliver(&mut self, received: Received) -> Option<(u32, u32, u64)> {
        for strided in self.output.views().filter_map(|view| view.strided.as_mut()) {
            // SAFETY: the view keeps its array alive, and an output's was found writable.
            unsafe { strided.unpack() }
        }
        let Received { source, tag, count } = received;
        (self.call.kind == Kind::Recv).then(|| (source, tag, count / self.elements_per_item.max(1)))
    }
}
