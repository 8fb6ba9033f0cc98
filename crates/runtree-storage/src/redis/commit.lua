#!lua flags=allow-oom
-- Compare-and-swap: applies one commit if all of its version checks pass, and otherwise nothing.
-- It interprets only the first 8 bytes of a record, which are its version.
--
-- KEYS  the hashes and sorted sets that the commit uses, all in one shard
-- ARGV  the notification channel, the notification, and then groups of: command, index into KEYS,
--       argument count, arguments. The groups are in this order:
--       TOUCH   optional; a write that changes nothing but is replicated
--       CHECK   the expected version, and then the fields that must have it
--       others  Redis write commands
--
-- Returns the zero-based index and the current record (empty if absent) of each failed check. The
-- list is empty if the commit was applied.
--
-- allow-oom lets accepted runs finish in a full Redis. The engine refuses new root runs earlier.

local ABSENT_VERSION = '\0\0\0\0\0\0\0\0'
local ARGV, KEYS, sub = ARGV, KEYS, string.sub -- Locals are faster than globals.
local conflicts = {}
local checked_count = 0
local group_start = 3
local first_write_start = nil

while group_start <= #ARGV do
  local command = ARGV[group_start]
  local key = KEYS[tonumber(ARGV[group_start + 1])]
  local group_end = group_start + 2 + tonumber(ARGV[group_start + 2])
  if command == 'TOUCH' then
    redis.call('HINCRBY', key, '', 0)
  elseif command == 'CHECK' then
    local expected_version = ARGV[group_start + 3]
    local records = redis.call('HMGET', key, unpack(ARGV, group_start + 4, group_end))
    for index = 1, #records do
      local record = records[index]
      if (record and sub(record, 1, 8) or ABSENT_VERSION) ~= expected_version then
        conflicts[#conflicts + 1] = { checked_count + index - 1, record or '' }
      end
    end
    checked_count = checked_count + #records
  else
    first_write_start = first_write_start or group_start
    -- Redis does not roll back, so every permission is checked before the first write.
    if not redis.acl_check_cmd(command, key, '0', '0') then
      return redis.error_reply('NOPERM this user may not run ' .. command .. ' on ' .. key)
    end
  end
  group_start = group_end + 1
end

if #conflicts > 0 then
  return conflicts
end

-- Subscribers can act on the notification only after the script has ended.
if ARGV[2] ~= '' then
  redis.call('PUBLISH', ARGV[1], ARGV[2])
end

group_start = first_write_start or group_start
while group_start <= #ARGV do
  local key = KEYS[tonumber(ARGV[group_start + 1])]
  local group_end = group_start + 2 + tonumber(ARGV[group_start + 2])
  redis.call(ARGV[group_start], key, unpack(ARGV, group_start + 3, group_end))
  group_start = group_end + 1
end
return conflicts
