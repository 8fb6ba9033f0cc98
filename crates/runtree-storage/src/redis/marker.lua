#!lua flags=allow-oom
-- Compare-and-set of one shard's replica marker.
--
-- KEYS  the hash that holds the marker
-- ARGV  the field, the expected value and the new value. An empty value means no marker
local key, field, expected_value, new_value = KEYS[1], ARGV[1], ARGV[2], ARGV[3]

if (redis.call('HMGET', key, field)[1] or '') ~= expected_value then
  return
elseif new_value == '' then
  redis.call('HDEL', key, field)
else
  redis.call('HSET', key, field, new_value)
end
