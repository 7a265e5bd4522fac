use std::{collections::HashMap, sync::Arc};

use muster_api::{Blocks, Count, Dtype, Extent, Kind, Node, Rank, Reduction, Signature};
use muster_schedule::{CostModel, Placement, candidates};
use muster_shm::{Mapping, Region, SpanMut, WHOLE};

use super::{Caller, Executor, Program, Workspace};
use crate::request::{Request, Ticket};

const NODES: u32 = 4;
const COUNT: u32 = 5000;

#[test]
fn executors_that_are_handed_each_others_slabs_run_every_allreduce() {
    let placement = Placement::new(0..NODES);
    let sum = Signature::new(Kind::Allreduce, Dtype::U32, Count(COUNT.into()));
    let (signature, len) = (Signature { reduction: Some(Reduction::Sum), ..sum }, sum.bytes());
    let memory = Arc::new(Mapping::create("test", u64::from(NODES) * len).unwrap().0);
    let workspace = &mut Workspace { pool: Default::default(), spread: None, quota: u64::MAX };
    for choice in candidates(&CostModel::default(), &signature, &placement) {
        let (mut programs, mut executors, mut buffers, mut receives) = (vec![], vec![], vec![], HashMap::new());
        for node in 0..NODES {
            let schedule = choice.schedule(&signature, &placement, Node(node));
            let program = Program::new(schedule, &signature, &[Rank(node)], 4096, 1 << 20).unwrap();
            for message in program.messages.iter().filter(|message| message.value.is_none()) {
                receives.insert((message.peer.index(), node as usize, message.number), message.step);
            }
            let block = Blocks::single(Extent { offset: u64::from(node) * len, len });
            let buffer = Region::new("buffer", &memory, block, WHOLE).unwrap();
            let terms: Vec<u32> = (0..COUNT).map(|index| index << node).collect();
            buffer.span_mut(0, 0..len).copy_from(bytemuck::cast_slice(&terms).into());
            let (input, output, mut executor) = (buffer.clone(), buffer.clone(), Executor::default());
            let request = Request { ticket: Ticket(0), signature, input, output, input_ready: len, timeout: None };
            executor.start(&program);
            executor.add_caller(&program, 0, Caller::new(request));
            programs.push(program);
            executors.push(executor);
            buffers.push(buffer);
        }
        while let Some(from) = executors.iter().position(Executor::has_work) {
            let (program, executor) = (&programs[from], &mut executors[from]);
            let Some(message) = executor.run(program, workspace).unwrap() else { continue };
            let message = program.messages[message as usize];
            let has_slab = |&value: &u32| executor.stream(message.step).next < executor.stream(value).next;
            let Some(value) = message.value.filter(has_slab) else { continue };
            let piece = executor.take(program, &workspace.pool, message.step, value);
            let (mut copy, to) = (workspace.pool.take(piece.span().size()), message.peer.index());
            SpanMut::from(copy.bytes_mut()).copy_from(piece.span());
            executor.sent(program, message.step, value);
            let step = receives[&(from, to, message.number)];
            assert!(executors[to].announce(&programs[to], step, len));
            executors[to].deliver(&programs[to], step, copy);
        }
        let sums: Vec<u32> = (0..COUNT).map(|index| 15 * index).collect();
        assert!(executors.iter().all(Executor::is_over), "{:?}", choice.algorithm);
        for buffer in buffers {
            assert!(buffer.span(0, 0..len).to_vec() == bytemuck::cast_slice(&sums), "{:?}", choice.algorithm);
        }
    }
}
