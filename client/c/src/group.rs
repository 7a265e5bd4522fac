//! `muster_group`: asking about one, forming one and freeing one.

use std::{
    ffi::{CStr, c_char, c_int},
    ptr::NonNull,
    slice,
    sync::Arc,
};

use client::{Error, Result, raw::ForeignCall};

use crate::{
    argument::{Out, hand_out, index, present},
    options::IdleCallback,
    status::{Status, guard},
};

pub struct Group {
    pub client: client::Group,
    pub idle: IdleCallback,
    /// For a world, the number under which its job waits to be left.
    pub job: Option<u64>,
    /// Shared by all handles of one group, of which a grow that finds nobody makes another.
    pub handles: Arc<()>,
}

#[unsafe(no_mangle)]
extern "C" fn muster_rank(group: Option<&Group>) -> c_int {
    group.map_or(-1, |group| group.client.rank() as c_int)
}

#[unsafe(no_mangle)]
extern "C" fn muster_size(group: Option<&Group>) -> c_int {
    group.map_or(-1, |group| group.client.size() as c_int)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn muster_enter_foreign(group: Option<&Group>, name: *const c_char) -> ForeignCall {
    // SAFETY: a name that is not NULL is a C string.
    let name = || (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) });
    group.map(|group| group.client.enter_foreign(name)).unwrap_or_default()
}

#[unsafe(no_mangle)]
extern "C" fn muster_leave_foreign(group: Option<&Group>, call: ForeignCall) {
    if let Some(group) = group {
        group.client.leave_foreign(call);
    }
}

/// # Safety
/// `out` is NULL or has room for all of `numbers`.
unsafe fn write_numbers(name: &str, numbers: Vec<usize>, out: *mut c_int) -> Result<()> {
    let out = present(name, NonNull::new(out))?;
    for (index, number) in numbers.into_iter().enumerate() {
        // SAFETY: the caller's promise.
        unsafe { out.add(index).write(number as c_int) };
    }
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn muster_group_world_ranks(group: Option<&Group>, ranks: *mut c_int) -> Status {
    // SAFETY: the caller has room for each member.
    guard(|| unsafe { write_numbers("ranks", present("group", group)?.client.world_ranks(), ranks) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn muster_group_nodes(group: Option<&Group>, nodes: *mut c_int) -> Status {
    // SAFETY: the caller has room for each member.
    guard(|| unsafe { write_numbers("nodes", present("group", group)?.client.nodes(), nodes) })
}

fn form(
    parent: Option<&Group>,
    group: Out<*mut Group>,
    how: impl FnOnce(&Group) -> Result<Option<client::Group>>,
) -> Status {
    hand_out("group", group, || {
        let parent = present("parent", parent)?;
        Ok(how(parent)?.map(|client| Group { client, idle: parent.idle, job: None, handles: Arc::default() }))
    })
}

/// # Safety
/// `ranks` is NULL or holds `count` numbers.
pub unsafe fn read_ranks(ranks: *const c_int, count: c_int) -> Result<Vec<usize>> {
    let (ranks, count) = (present("ranks", NonNull::new(ranks.cast_mut()))?, index("count", count)?);
    // SAFETY: the caller's promise.
    let ranks = unsafe { slice::from_raw_parts(ranks.as_ptr(), count) };
    ranks.iter().map(|&rank| index("ranks", rank)).collect()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn muster_subgroup(
    parent: Option<&Group>,
    ranks: *const c_int,
    count: c_int,
    group: Out<*mut Group>,
) -> Status {
    // SAFETY: the caller lists `count` ranks.
    form(parent, group, |parent| parent.client.subgroup(&unsafe { read_ranks(ranks, count) }?).map(Some))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn muster_subgroup_with_key(
    parent: Option<&Group>,
    ranks: *const c_int,
    count: c_int,
    key: u64,
    group: Out<*mut Group>,
) -> Status {
    // SAFETY: the caller lists `count` ranks.
    form(parent, group, |parent| parent.client.subgroup_with_key(&unsafe { read_ranks(ranks, count) }?, key).map(Some))
}

#[unsafe(no_mangle)]
extern "C" fn muster_duplicate(parent: Option<&Group>, group: Out<*mut Group>) -> Status {
    form(parent, group, |parent| parent.client.duplicate().map(Some))
}

#[unsafe(no_mangle)]
extern "C" fn muster_split(parent: Option<&Group>, color: c_int, key: i64, group: Out<*mut Group>) -> Status {
    if group.is_none() {
        muster_count_refusal(parent);
    }
    form(parent, group, |parent| parent.idle.during(|idle| parent.client.split_with(color.try_into().ok(), key, idle)))
}

#[unsafe(no_mangle)]
extern "C" fn muster_shrink(parent: Option<&Group>, group: Out<*mut Group>) -> Status {
    form(parent, group, |parent| parent.idle.during(|idle| parent.client.shrink_with(idle)).map(Some))
}

#[unsafe(no_mangle)]
extern "C" fn muster_agree(group: Option<&Group>, flag: c_int, agreed: Out<c_int>) -> Status {
    guard(|| {
        let (agreed, group) = (present("agreed", agreed)?.write(0), present("group", group)?);
        *agreed = group.idle.during(|idle| group.client.agree_with(flag != 0, idle))?.into();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn muster_grow(parent: Option<&Group>, at_least: c_int, group: Out<*mut Group>) -> Status {
    hand_out("group", group, || {
        let (parent, at_least) = (present("parent", parent)?, index("at_least", at_least)?);
        let client = parent.idle.during(|idle| parent.client.grow_with(at_least, idle))?;
        let handles = if client.size() == parent.client.size() { parent.handles.clone() } else { Arc::default() };
        Ok(Group { client, idle: parent.idle, job: None, handles })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn muster_count_refusal(group: Option<&Group>) {
    if let Some(group) = group {
        group.client.count_refusal();
    }
}

#[unsafe(no_mangle)]
extern "C" fn muster_connect(group: Option<&Group>) -> Status {
    guard(|| present("group", group)?.client.connect())
}

#[unsafe(no_mangle)]
extern "C" fn muster_abort(group: Option<&Group>) -> Status {
    guard(|| present("group", group)?.client.abort())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn muster_group_free(group: *mut Group) -> Status {
    // SAFETY: a group that is not NULL came from `hand_out`, and the caller gives it up.
    guard(|| unsafe {
        match group.as_ref().map(|group| group.job) {
            None => Ok(()),
            Some(Some(_)) => Err(Error::invalid("group", "it is the world: free it with muster_finalize")),
            Some(None) => {
                let Group { client, handles, .. } = *Box::from_raw(group);
                Arc::into_inner(handles).map_or(Ok(()), |()| client.release())
            }
        }
    })
}
