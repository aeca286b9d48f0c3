-- Gives the lock KEYS[1] to the owner ARGV[1] for ARGV[2] milliseconds. Its
-- owner may call again to extend it. Returns 1, or 0 if another owner holds it.
local owner = redis.call('GET', KEYS[1])
if owner and owner ~= ARGV[1] then
  return 0
end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return 1
