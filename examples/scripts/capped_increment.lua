-- Adds one to KEYS[1] unless that would take it past ARGV[1].
-- Returns the new count, or nil at the cap.
local cap = tonumber(ARGV[1])
if not cap then
  return redis.error_reply('ERR the cap must be a number')
end
if tonumber(redis.call('GET', KEYS[1]) or 0) + 1 > cap then
  return false
end
return redis.call('INCR', KEYS[1])
