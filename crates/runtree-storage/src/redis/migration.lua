#!lua flags=allow-oom
-- Renames one shard's keys from format 1 to format 2, atomically.
--
-- KEYS  pairs of a format 1 key and its new name. The hashes come first
-- ARGV  the number of hashes, and the text of a tombstone
--
-- Each old name is left holding a tombstone of the other type, so that every command of a 0.1.0
-- process fails with WRONGTYPE.
local hash_count, tombstone = tonumber(ARGV[1]), ARGV[2]

local is_migrated = type(redis.pcall('HLEN', KEYS[1])) == 'table'
if is_migrated then
  return
end

-- Redis does not roll back, so every permission is checked before the first write.
local required_commands = {
  { 'RENAME', KEYS[1], KEYS[2] },
  { 'ZADD', KEYS[1], '0', '0' },
  { 'HSET', KEYS[1], '0', '0' },
}
for _, command in ipairs(required_commands) do
  if not redis.acl_check_cmd(unpack(command)) then
    return redis.error_reply(
      'NOPERM migrating the namespace to format 2 needs +' .. command[1]:lower() .. ' in the ACL'
    )
  end
end

for index = 1, #KEYS / 2 do
  local old_key, new_key = KEYS[2 * index - 1], KEYS[2 * index]
  if index <= hash_count then
    if redis.call('HLEN', old_key) > 0 then
      redis.call('RENAME', old_key, new_key)
    end
    redis.call('ZADD', old_key, 0, tombstone)
  else
    if #redis.call('ZRANGE', old_key, 0, 0) > 0 then
      redis.call('RENAME', old_key, new_key)
    end
    redis.call('HSET', old_key, tombstone, '')
  end
end
