//! Reads the state of a primary's replicas from `INFO replication`.

use redis::InfoDict;

/// A replica reports its offset every second, and `lag` is rounded to whole seconds.
const MAX_LAG_SECONDS: u64 = 2;

#[derive(Clone, Copy, Default)]
pub(super) struct ReplicaCounts {
    /// All that are connected, in any state.
    pub connected: u8,
    /// Those that have received the snapshot and are still reporting.
    pub online: u8,
    /// Those of `online` that have acknowledged an offset. The others are still loading the
    /// snapshot, or nothing has been written since they connected.
    pub live: u8,
}

pub(super) fn count_replicas(info: &InfoDict) -> ReplicaCounts {
    let mut counts = ReplicaCounts::default();
    for line in (0..u8::MAX).map_while(|index| info.get::<String>(&format!("slave{index}"))) {
        let get_field =
            |name| line.split(',').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
        let get_number = |name| get_field(name).and_then(|text| text.parse::<u64>().ok());
        let is_online = get_field("state") == Some("online")
            && get_number("lag").is_none_or(|lag| lag <= MAX_LAG_SECONDS);
        counts.connected += 1;
        counts.online += u8::from(is_online);
        counts.live += u8::from(is_online && get_number("offset") != Some(0));
    }
    counts
}
