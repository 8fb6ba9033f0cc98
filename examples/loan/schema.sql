PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;

CREATE TABLE IF NOT EXISTS reservations (loan_id TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS payouts (idempotency_key TEXT PRIMARY KEY, cents INTEGER);
CREATE TABLE IF NOT EXISTS accounts (loan_id TEXT PRIMARY KEY, rate REAL);
CREATE TABLE IF NOT EXISTS emails (loan_id TEXT, template TEXT);

-- Every request that a service has accepted from an activity, including repeated ones.
CREATE TABLE IF NOT EXISTS requests (activity TEXT, loan_id TEXT, run_id TEXT, process_id INTEGER);

-- Insert a row to inject a fault. With `outage`, the activity's requests for that loan fail. With
-- `no_response`, the bank executes the payout, and responds only after the row has been deleted.
CREATE TABLE IF NOT EXISTS faults (kind TEXT, activity TEXT, loan_id TEXT, UNIQUE (kind, activity, loan_id));
