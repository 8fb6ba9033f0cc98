-- Versioned records. `kind` is the discriminant of the record kind, and `field` is the key.
CREATE TABLE records_v2 (
    kind  INTEGER NOT NULL,
    field BLOB NOT NULL,
    value BLOB NOT NULL,
    UNIQUE (kind, field)
) STRICT;

-- Index entries. `idx` is the discriminant of the index.
CREATE TABLE entries_v2 (
    idx   INTEGER NOT NULL,
    shard INTEGER NOT NULL,
    entry BLOB NOT NULL,
    PRIMARY KEY (idx, shard, entry)
) STRICT, WITHOUT ROWID;

-- Counters, summed over all shards. `field` is the counter's name.
CREATE TABLE counts_v2 (
    field BLOB PRIMARY KEY,
    value INTEGER NOT NULL
) STRICT, WITHOUT ROWID;

-- The broker's messages. `held_until` is the end of the visibility timeout, in Unix milliseconds:
-- a message is ready once it has passed, so a dead consumer's messages are redelivered. `holder` is
-- the id of the last consumer, or NULL if the message has never been delivered.
CREATE TABLE messages_v2 (
    id         INTEGER PRIMARY KEY AUTOINCREMENT,
    queue      TEXT NOT NULL,
    held_until INTEGER NOT NULL DEFAULT 0,
    holder     INTEGER,
    body       BLOB NOT NULL
) STRICT;
CREATE INDEX messages_in_order ON messages_v2 (queue, id, held_until);

-- The latest events, which every process polls. A row has either the name of a queue that has a
-- ready message (`queue`), or a commit notification (`signals`).
CREATE TABLE events (
    seq     INTEGER PRIMARY KEY,
    queue   TEXT,
    signals BLOB
) STRICT;
