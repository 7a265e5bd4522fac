//! The commands on a rank's ring. Everything read from there is checked before use.

use std::rc::Rc;

use muster_api::{Error, ErrorKind, GroupId, Rank, Received, Result, Signature};
use muster_shm::{
    Descriptor, Memory, Region,
    board::CHUNK,
    rings::{Command, Forecast, SLOTS},
};

use super::{
    groups::{Groups, Submission},
    queue::CommandQueue,
    requests::Origin,
};
use crate::job::memories::RankArena;

/// What becomes of a command.
enum Outcome {
    Answered(Result<Received>),
    /// It is answered when it has run.
    Started,
    /// It is the rank's last.
    Left(Result<()>),
    /// A client checks its calls, so this one is broken.
    Expelled(Error),
}

/// Carries out at most so many commands, and returns whether the queue stays open.
#[inline]
pub(super) fn drain(groups: &mut Groups, queue: &Rc<CommandQueue>, most: usize) -> bool {
    for _ in 0..most {
        let Some((slot, _)) = queue.peek() else { break };
        queue.position.set(queue.position.get().wrapping_add(1));
        let outcome = match queue.rings.slot(slot).command().filter(|_| queue.in_flight.get() < SLOTS) {
            Some(command) => run(groups, queue, slot, command),
            None => Outcome::Expelled(Error::new(ErrorKind::Refused, "the daemon found garbage in this rank's ring")),
        };
        match outcome {
            Outcome::Started => {}
            Outcome::Answered(answer) => queue.rings.complete(slot, &answer),
            Outcome::Left(answer) => {
                queue.rings.complete(slot, &answer.map(|()| Received::default()));
                return false;
            }
            Outcome::Expelled(error) => {
                let (job, rank) = (groups.job.key.name.as_str(), queue.caller.rank.0);
                tracing::warn!(job, rank, error = error.to_string(), "dropped a rank");
                queue.rings.complete(slot, &Err(error));
                queue.expelled.notify_one();
                return false;
            }
        }
    }
    true
}

#[inline]
fn run(groups: &mut Groups, queue: &Rc<CommandQueue>, slot: u32, command: Command) -> Outcome {
    let (rank, preferences, origin) =
        (queue.caller.rank, &queue.caller.preferences, || Origin::Ring(queue.clone(), slot));
    let answer = match command {
        Command::Post { group, sequence, signature, .. } if groups.is_settled(group, sequence, &signature) => {
            groups.stats.count(signature.kind, 1);
            groups.engine.advance_to(rank, group, sequence + 1)
        }
        Command::Post { group, sequence, .. } if queue.in_flight.get() >= groups.job.max_in_flight => {
            groups.refuse_past_in_flight(rank, group, sequence)
        }
        Command::Post { group, sequence, signature, timeout, input, output } => {
            let posted = open_buffers(groups, queue, group, &signature, [input, output]).and_then(|(input, output)| {
                if signature.kind.is_collective() {
                    groups.engine.advance_to(rank, group, sequence)?;
                }
                let submission = Submission { group, signature, timeout, input, output, memory: Memory::Arena };
                groups.post(&queue.caller, submission, origin())
            });
            match posted {
                Ok(()) => return Outcome::Started,
                Err(error) if error.argument() != Some("group") => return Outcome::Expelled(error),
                Err(error) => Err(error),
            }
        }
        Command::Took { group, sequence, signature } => {
            groups.stats.count(signature.kind, 1);
            let advanced = groups.engine.advance_to(rank, group, sequence);
            advanced.and_then(|()| groups.engine.took(groups.now, rank, group, &preferences.sign(signature)))
        }
        Command::Forecast { group, signature } => {
            let on_board = signature.kind.is_collective() && groups.boards.get(group).is_some();
            let forecast = groups.engine.forecast(rank, group, &preferences.sign(signature));
            let forecast = forecast.map(|it| if on_board { Forecast { slab: CHUNK, ..it } } else { it });
            return Outcome::Answered(forecast.map(Received::from));
        }
        Command::Form { group, members } => {
            let Some(members) = read_members(&queue.arena, members, groups.job.nodes.len()) else {
                return Outcome::Expelled(Error::invalid("ranks", "their list lies outside the arena"));
            };
            match groups.form(rank, group, members) {
                // Not even the refusal can be kept, so its peers must hear of a death instead.
                Err(error) if error.kind() == ErrorKind::Limit => return Outcome::Expelled(error),
                outcome => outcome,
            }
        }
        Command::Shrink { group, sequence, flags } => {
            let flags = flags.open("flags", &queue.arena, 1);
            let started = flags.map(|flags| groups.shrink(&queue.caller, group, sequence, flags, origin()));
            return started.map_or_else(Outcome::Expelled, |()| Outcome::Started);
        }
        Command::Vote { group, vote, timeout, votes } => {
            let votes = votes.open("votes", &queue.arena, 1);
            let started = votes.map(|votes| groups.vote(rank, group, (vote, timeout), votes, origin()));
            return started.map_or_else(Outcome::Expelled, |()| Outcome::Started);
        }
        Command::Open { group } => match groups.open(rank, group) {
            Ok(index) => return Outcome::Answered(Ok(Received { count: index.into(), ..Received::default() })),
            Err(error) => Err(error),
        },
        Command::Failed { group, sequence } => {
            groups.note_own_failure(rank, group, sequence);
            Ok(())
        }
        Command::Watch { group, sequence, signature, timeout } => {
            groups.engine.watch(groups.now, rank, group, sequence, &signature, timeout)
        }
        Command::Unwatch { group, next } => {
            groups.engine.unwatch(rank, group);
            groups.engine.advance_to(rank, group, next)
        }
        Command::Flush { group } => {
            groups.flush(group, origin());
            return Outcome::Started;
        }
        Command::Free { group } => groups.free(rank, group),
        Command::Abort { group } => groups.abort(rank, group),
        Command::Leave { crashed } => return Outcome::Left(groups.depart(rank, crashed)),
    };
    Outcome::Answered(answer.inspect_err(|error| groups.note_failure(error)).map(|()| Received::default()))
}

#[inline]
fn open_buffers(
    groups: &mut Groups,
    queue: &CommandQueue,
    group: GroupId,
    signature: &Signature,
    [input, output]: [Descriptor; 2],
) -> Result<(Region, Region)> {
    let (member, size, _) = groups.engine.membership(queue.caller.rank, group)?;
    signature.check(size)?;
    let input = input.open("input", &queue.arena, signature.kind.input_blocks(member, signature.root, size))?;
    Ok((input, output.open("output", &queue.arena, signature.kind.output_blocks(member, signature.root, size))?))
}

fn read_members(arena: &RankArena, list: Descriptor, most: usize) -> Option<Vec<Rank>> {
    let list = list.open("ranks", arena, 1).ok().filter(|list| list.blocks().total() <= 4 * most as u64)?;
    let bytes = list.span(0, 0..u64::MAX).to_vec();
    Some(bytes.as_chunks().0.iter().map(|&word| Rank(u32::from_le_bytes(word))).collect())
}
