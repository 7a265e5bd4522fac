//! The `Run` call: an operation on ranges of the rank's arena.

use std::time::Duration;

use muster_api::{Error, Resolved, Result, Side, Signature, v1};
use muster_shm::{Mapping, Memory, Region, Segments, WHOLE, board::may_share};

use super::{
    caller::Caller,
    operation::Operation,
    reply::{Replies, Reply},
    session::Sessions,
};

/// By its address, since ranges of different segments must not seem to overlap.
fn side<'a>(name: &str, range: &'a v1::Range, segment: &Mapping) -> Result<Side<'a>> {
    let (&v1::Range { offset, length, ref displacements, .. }, arena) = (range, segment.size());
    if offset.checked_add(length).is_none_or(|end| end > arena) {
        return Err(Error::invalid(
            name,
            format!("the range of {length} bytes at {offset} lies outside the arena of {arena} bytes"),
        ));
    }
    Ok(Side { address: segment.address() + offset, len: length, counts: &[], displacements })
}

fn resolve(operation: &Operation, input: v1::Range, output: v1::Range) -> Result<(Signature, Region, Region)> {
    let arena = operation
        .session
        .arena
        .get()
        .ok_or_else(|| Error::invalid("session", "it has no arena: attach one, or call Transfer"))?;
    let segment = |name, range: &v1::Range| {
        arena.get(range.segment).ok_or_else(|| Error::invalid(name, format!("there is no segment {}", range.segment)))
    };
    let (source, target) = (segment("input", &input)?, segment("output", &output)?);
    let call = operation.call(side("input", &input, &source)?, side("output", &output, &target)?)?;
    let Resolved { signature, input, output, .. } = call.resolve(operation.member, operation.size)?;
    let (input, output) = (input.rebased(source.address()), output.rebased(target.address()));
    Ok((signature, Region::new("input", &source, input, WHOLE)?, Region::new("output", &target, output, WHOLE)?))
}

pub(super) fn run(
    sessions: &Sessions,
    caller: Caller,
    allowed: Option<Duration>,
    request: v1::RunRequest,
) -> Result<Replies<v1::RunReply>> {
    let mut operation = Operation::new(sessions, caller.uid, request.operation)?;
    let (input, output) = (request.input.unwrap_or_default(), request.output.unwrap_or_default());
    let (signature, mut input, output) = resolve(&operation, input, output).inspect_err(|_| operation.refuse())?;
    let overwritten = input.overlaps(&output)
        && !may_share(
            &signature,
            input.blocks(),
            output.blocks(),
            operation.member,
            operation.size,
            operation.one_node,
        );
    let (mut memory, mut lease) = (Memory::Arena, None);
    if operation.claim_leave(input.blocks(), output.blocks()) || overwritten {
        let copy = operation.stage(input.blocks(), WHOLE)?;
        copy.region.copy_from(&input, 0..u64::MAX);
        (input, memory, lease) = (copy.region, Memory::Inline, copy.lease);
    }
    let submission = operation.submission(signature, input, output, memory);
    Ok(Reply::stream(allowed, |reply| async move {
        let posted = operation.post(caller.connection, submission, [lease, None], u64::MAX).await?;
        reply.posted().await?;
        posted.finish(reply).await
    }))
}
