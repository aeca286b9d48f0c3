-- check_slots raises an error if the keys of a command span slots, and otherwise returns its arguments. After one such
-- command, Valkey 9.1.0 rejects the commands of every later script. Redis needs no check: it only returns the error.
--
-- $CHECK_COMMAND comes from slotcheck.go. It passes the keys that the server's own key finders select to check_keys, even in a
-- call with invalid options.
local function check_slots(...)
  if redis.VALKEY_VERSION and type((...)) == 'string' then
    local call, name, tag = {...}, (...):lower()
    local function check_keys(first, last, step)
      for i = first, last, step do
        local key = call[i]
        if type(key) == 'number' then key = ('%.17g'):format(key) end
        if type(key) ~= 'string' then return end
        key = key:match'^[^{]*{([^}]+)}' or key
        tag = tag or key
        if key ~= tag then
          $SLOT_FUNCTION
          $RAISE_ERROR
          -- A stored library may be copied to a standalone server.
          if slot(key) ~= slot(tag) and not (redis.pcall('cluster', 'myid').err or ''):find'support disabled' then
            refuse("ERR Command '" .. name .. "' in script attempted to access keys that don't hash to the same slot")
          end
        end
      end
    end
    $CHECK_COMMAND
  end
  return ...
end
