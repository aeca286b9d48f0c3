-- Sets KEYS[1] to ARGV[1] for ARGV[2] seconds and returns 1. If it holds that
-- value already, leaves it and its expiry alone and returns 0.
if redis.call('GET', KEYS[1]) == ARGV[1] then
  return 0
end
redis.call('SET', KEYS[1], ARGV[1], 'EX', ARGV[2])
return 1
