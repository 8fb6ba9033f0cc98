CREATE TABLE IF NOT EXISTS entries (
    run   TEXT PRIMARY KEY,
    entry TEXT NOT NULL,
    date  TEXT NOT NULL,
    state TEXT NOT NULL DEFAULT 'recorded',
    audit TEXT
);
